"""Run a function on real ranks, each in a process of its own, without paying for the imports every time.

    patched(function, *args, ranks=2)   CPU device and `mcompat.auto`; torch.distributed is up
    stock(function, *args)              the same with the CPU device alone: Megatron as published
    fresh(function, *args)              torch is imported, Megatron and mcompat's hook are not

Each returns the function's result, or with `ranks` a list of the ranks' results, and re-raises its exception.
The function must be defined at module level. Test modules import Megatron only inside such functions.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import importlib
import multiprocessing.connection
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings

import torch
from torch.storage import _load_from_bytes

TIMEOUT = 600
_PR_SET_PDEATHSIG = 1
LAYERS = "MCOMPAT_TEST_LAYERS"  # see the fixture `each_spec`

_TORCH = ("torch._dynamo", "torch._inductor.compile_fx", "torch.distributed.checkpoint", "torch.distributed.fsdp")
_MEGATRON = (
    "megatron.core.models.gpt.gpt_layer_specs",
    "megatron.core.optimizer",
    "megatron.core.pipeline_parallel",
    "megatron.core.dist_checkpointing",
)
_servers = {}


class RemoteTraceback(Exception):
    pass


def _prepare(mode, preload):
    if mode == "fresh":
        return
    # Strict, so that a patch that fails to apply fails the test.
    os.environ.update(
        MCOMPAT_DEVICE="cpu", MCOMPAT_STRICT="1", **({"MCOMPAT_DISABLE": "all"} if mode == "stock" else {})
    )
    importlib.import_module("mcompat.auto")
    for name in (*_MEGATRON, *preload):
        # A module that cannot be imported is the business of the test that needs it.
        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            importlib.import_module(name)


def _run_rank(job, rank, folder, distributed):
    log = os.open(f"{folder}/log{rank}", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.stdout = sys.stderr = open(1, "w", buffering=1, closefd=False)  # noqa: SIM115
    try:
        function, args, kwargs, ranks, env, sys.path[:] = pickle.loads(job)
        os.environ.update(env, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
        if distributed:
            torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
        result = function(*args, **kwargs)
        # Newer cores put their own function here, and unpickling that would import Megatron into pytest's process.
        torch.storage._load_from_bytes = _load_from_bytes
        outcome = pickle.dumps((result, None))
        if distributed and ranks > 1 and torch.distributed.is_initialized():
            torch.distributed.barrier()  # a rank that exits early would break the others' connections
    except BaseException as error:
        try:
            outcome = pickle.dumps((error, traceback.format_exc()))
            assert type(error).__module__.partition(".")[0] in ("builtins", "mcompat", "torch", "_pickle")
            pickle.loads(outcome)
        except Exception:  # unpickling it would import Megatron into pytest's process, or fail
            text = "".join(traceback.format_exception(error))
            outcome = pickle.dumps((RuntimeError(f"{type(error).__name__}: {error}"), text))
        failed = True
    else:
        failed = False
    with open(f"{folder}/outcome{rank}", "wb") as file:
        file.write(outcome)
    return int(failed)


def _fork(work):
    # Linux sends the signal below when the thread that forked ends, not the process.
    dies_with_parent = sys.platform == "linux" and threading.current_thread() is threading.main_thread()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid == 0:
        code = 70
        try:
            os.setpgid(0, 0)
            if dies_with_parent:  # or a stuck rank would outlive an interrupted run
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            code = work()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code or 0)
    return pid


def _supervise(pids):
    """Wait for the ranks. Returns the first one to fail and its exit code, having stopped the rest."""
    deadline, waiting, failure = time.monotonic() + TIMEOUT, dict(enumerate(pids)), None
    while waiting and failure is None:
        for rank, pid in list(waiting.items()):
            done, code = os.waitpid(pid, os.WNOHANG)
            if done:
                del waiting[rank]
                failure = failure or (code and (rank, os.waitstatus_to_exitcode(code))) or None
        if waiting and time.monotonic() > deadline:
            failure = (next(iter(waiting)), "a time-out")
        time.sleep(0.005)
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
    for pid in waiting.values():
        os.waitpid(pid, 0)
    return failure


def _serve(connection, mode, preload):
    for other in _servers.values():
        other.close()
    _prepare(mode, preload)
    gc.freeze()
    while True:
        try:
            job, ranks, folder, distributed = connection.recv()
        except EOFError:
            return
        pids = [_fork(functools.partial(_run_rank, job, rank, folder, distributed)) for rank in range(ranks)]
        connection.send(_supervise(pids))


def _stop(connection, pid):
    """Reap a server, so that the CPU time of its ranks counts as this process's."""
    connection.close()
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


def _server(mode, preload):
    if (mode, preload) not in _servers:
        for name in _TORCH:
            importlib.import_module(name)
        assert "megatron.core" not in sys.modules, "import Megatron only inside a function that runs in a child"
        _servers[mode, preload], theirs = multiprocessing.connection.Pipe()
        atexit.register(_stop, _servers[mode, preload], _fork(functools.partial(_serve, theirs, mode, preload)))
        theirs.close()
    return _servers[mode, preload]


def _run(mode, function, *args, ranks=None, env=None, distributed=None, preload=(), **kwargs):
    """`env` is set after the imports. `preload` names more modules to import once, such as a bridge."""
    count = ranks or 1
    distributed = (mode != "fresh" or count > 1) if distributed is None else distributed
    job = pickle.dumps((function, args, kwargs, count, {LAYERS: os.environ.get(LAYERS, ""), **(env or {})}, sys.path))
    server = _server(mode, tuple(preload))
    with tempfile.TemporaryDirectory() as folder:
        server.send((job, count, folder, distributed))
        failure = server.recv()

        def read(name):
            with contextlib.suppress(FileNotFoundError), open(f"{folder}/{name}", "rb") as file:
                return file.read()
            return b""

        for rank in range(count):
            print(read(f"log{rank}").decode(errors="replace"), end="")
        if failure:
            rank, code = failure
            if not read(f"outcome{rank}"):
                raise RuntimeError(f"rank {rank} ended with {code}")
            error, text = pickle.loads(read(f"outcome{rank}"))
            raise error from RemoteTraceback(f"on rank {rank}\n{text}")
        results = [pickle.loads(read(f"outcome{rank}"))[0] for rank in range(count)]
    return results if ranks else results[0]


patched = functools.partial(_run, "patched")
stock = functools.partial(_run, "stock")
fresh = functools.partial(_run, "fresh")
