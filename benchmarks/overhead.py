"""What the patches cost, as ratios from one run: `python benchmarks/overhead.py`, with Megatron installed.

Variants take turns, and each is judged by its fastest round, which other load on the machine disturbs least.
"""

from __future__ import annotations

import argparse
import importlib
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection


def fastest(variants: list[Callable[[], float]], rounds: int) -> list[float]:
    return [min(times) for times in zip(*([run() for run in variants] for _ in range(rounds)), strict=True)]


def interpreter(code: str) -> Callable[[], float]:
    def run() -> float:
        began = time.perf_counter()
        subprocess.run([sys.executable, "-W", "ignore", "-c", code], check=True, stderr=subprocess.DEVNULL)
        return time.perf_counter() - began

    return run


def trainer(patched: bool, connection: Connection) -> None:
    """Takes one step of the selftest's two-layer model whenever asked."""
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    os.environ.update(MCOMPAT_DEVICE=device, MCOMPAT_DISABLE="" if patched else "all")
    importlib.import_module("mcompat.auto")
    from mcompat.selftest import models, passes
    from mcompat.selftest.layout import Layout

    torch.set_num_threads(1)
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    models.initialize(Layout())
    state, tokens = models.make_trainer(models.make_model()), models.random_tokens(64)
    while connection.recv():
        began = time.perf_counter()
        loss = passes.language_model_losses(state, tokens, steps=1)[0]
        connection.send((time.perf_counter() - began, loss))
    torch.distributed.destroy_process_group()


def step_times(rounds: int) -> tuple[list[float], bool]:
    """The two variants' step times, and whether every loss was bit-identical."""
    context, connections, losses = multiprocessing.get_context("spawn"), [], ([], [])
    for patched in (False, True):
        ours, theirs = context.Pipe()
        context.Process(target=trainer, args=(patched, theirs)).start()
        theirs.close()
        connections.append(ours)

    def step(index: int) -> float:
        connections[index].send(True)
        seconds, loss = connections[index].recv()
        losses[index].append(loss)
        return seconds

    times = fastest([lambda: step(0), lambda: step(1)], rounds)
    for connection in connections:
        connection.send(False)
    return times, losses[0] == losses[1]


def report(what: str, times: list[float], limit: float) -> None:
    print(
        f"{what:<22} {times[0] * 1e3:9.2f} ms {times[1] * 1e3:9.2f} ms  ratio {times[1] / times[0]:.3f}  limit {limit}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10, help="imports of Megatron; the cheap rows take many more")
    rounds = parser.parse_args().rounds
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    print(f"{'':<22} {'without':>12} {'with':>12}")
    report("import mcompat.auto", fastest([interpreter("pass"), interpreter("import mcompat.auto")], 10 * rounds), 1.5)
    imports = [interpreter("import megatron.core"), interpreter("import mcompat.auto, megatron.core")]
    report("import megatron.core", fastest(imports, rounds), 1.03)
    times, identical = step_times(50 * rounds)
    report("training step", times, 1.01)
    print("losses are", "bit-identical" if identical else "DIFFERENT")
    sys.exit(not identical)


if __name__ == "__main__":
    main()
