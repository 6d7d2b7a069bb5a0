"""Run a function on the GPU, on NCCL ranks that have TransformerEngine.

    on_gpu(function, *args, ranks=2)    with `mcompat.auto`
    stock_on_gpu(function, *args)       Megatron as published
    torch_on_gpu(function, *args)       with `mcompat.auto` and the torch backend

They return and raise as `patched` does. CUDA does not survive a fork, and cuDNN takes seconds over each new shape of
attention, so the ranks live on until `stop_ranks`. Between calls only Megatron's process groups, its logged losses and
the choice of patches are reset. With `env`, or with `alone=True` for a function that changes more, they serve that one
call. Ranks share a card if there are too few.
"""

import atexit
import contextlib
import functools
import importlib
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import tempfile
import traceback
import warnings

import torch
from torch.storage import _load_from_bytes

from mcompat._api import ENGINE
from tests.support import models
from tests.support.processes import RemoteTraceback

TIMEOUT = 300

REPRODUCIBLE = {
    "NVIDIA_TF32_OVERRIDE": "0",
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
_SMALL_GROUPS = {"NCCL_MAX_NCHANNELS": "1", "NCCL_BUFFSIZE": str(1 << 20)}  # quicker to make, too


def sharing_a_card(rank):
    """NCCL takes two ranks on one GPU if it believes them to be on two hosts. Their traffic stays on loopback."""
    return {"NCCL_HOSTID": f"rank-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def _start_rank(rank, ranks, store, env):
    os.environ.update({**REPRODUCIBLE, **_SMALL_GROUPS, **env}, RANK=str(rank), WORLD_SIZE=str(ranks))
    card = rank % torch.cuda.device_count()
    os.environ.update(sharing_a_card(rank) if ranks > torch.cuda.device_count() else {}, LOCAL_RANK=str(card))
    warnings.simplefilter("ignore")
    importlib.import_module("mcompat.auto")
    torch.cuda.set_device(card)
    torch.distributed.init_process_group("nccl", store, rank=rank, world_size=ranks)


def _forget_groups():
    from megatron.core import parallel_state

    parallel_state.destroy_model_parallel()
    parallel_state._POSITION_EMBEDDING_GLOBAL_RANKS = None  # 0.11 and 0.12 keep the last layout's
    for group in list(torch.distributed.distributed_c10d._world.pg_map)[1:]:  # Megatron only forgets them
        torch.distributed.destroy_process_group(group)
    if "transformer_engine.pytorch" in sys.modules:  # it would go on reducing FP8 maxima over them
        importlib.import_module("transformer_engine.pytorch.fp8").FP8GlobalStateManager.reset()


def _serve(connection, *place):
    os.setpgid(0, 0)  # a save starts a helper process, which must end with its rank
    _start_rank(*place)
    importlib.import_module("megatron.core")
    selection = ENGINE.selection
    while True:
        function, args, kwargs = connection.recv()
        try:
            outcome = function(*args, **kwargs), None
        except BaseException as error:
            known = type(error).__module__.partition(".")[0] in ("builtins", "mcompat")
            outcome = error if known else RuntimeError(f"{type(error).__name__}: {error}"), traceback.format_exc()
        # Newer cores put their own function here, and unpickling that would import Megatron into pytest's process.
        theirs, torch.storage._load_from_bytes = torch.storage._load_from_bytes, _load_from_bytes
        connection.send_bytes(pickle.dumps(outcome))
        torch.storage._load_from_bytes = theirs
        _forget_groups()
        models.forget_logged_losses()
        if ENGINE.selection != selection:
            ENGINE.apply(selection)


class _Ranks:
    def __init__(self, count, env):
        context = multiprocessing.get_context("spawn")
        self.folder = tempfile.TemporaryDirectory()
        self.connections, self.processes = [], []
        for rank in range(count):
            ours, theirs = context.Pipe()
            place = (rank, count, f"file://{self.folder.name}/store", env)
            self.processes.append(context.Process(target=_serve, args=(theirs, *place)))
            self.processes[-1].start()
            self.connections.append(ours)
            theirs.close()
        atexit.register(self.stop)  # before multiprocessing's own handler, which would wait for them

    def stop(self):
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()  # it may have no group yet
        self.processes = []

    def _outcomes(self):
        outcomes = {}
        while waiting := [connection for connection in self.connections if connection not in outcomes]:
            failed = any(text for _, text in outcomes.values())
            ready = multiprocessing.connection.wait(waiting, 5 if failed else TIMEOUT)
            if not ready:  # the others are stuck in a collective
                break
            try:
                outcomes[ready[0]] = pickle.loads(ready[0].recv_bytes())
            except (EOFError, ConnectionError):
                break
        return [outcomes[connection] for connection in self.connections if connection in outcomes]

    def run(self, *job):
        for connection in self.connections:
            connection.send(job)
        outcomes = self._outcomes()
        failure = next(((error, text) for error, text in outcomes if text), None)
        complete = len(outcomes) == len(self.connections)
        if not complete or (failure and "CUDA" in failure[1]):
            self.stop()
        if failure:
            raise failure[0] from RemoteTraceback(failure[1])
        if not complete:
            raise RuntimeError("a rank died, or ran out of time")
        return [result for result, _ in outcomes]


_living = {}


def stop_ranks():
    while _living:
        _living.popitem()[1].stop()


def _run(settings, function, *args, ranks=None, env=None, alone=False, **kwargs):
    key = (tuple(settings), ranks or 1, object() if env or alone else None)
    if key not in _living or not _living[key].processes:
        _living[key] = _Ranks(ranks or 1, {**settings, **(env or {})})
    try:
        results = _living[key].run(function, args, kwargs)
    finally:
        if env or alone:
            _living.pop(key).stop()
    return results if ranks else results[0]


on_gpu = functools.partial(_run, {"MCOMPAT_STRICT": "1"})
stock_on_gpu = functools.partial(_run, {"MCOMPAT_DISABLE": "all"})
torch_on_gpu = functools.partial(_run, {"MCOMPAT_STRICT": "1", "MCOMPAT_BACKEND": "torch"})
