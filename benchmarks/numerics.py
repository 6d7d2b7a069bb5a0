"""What the corrections and alignments add to a step: `python -m benchmarks.numerics`, with Megatron installed.

The model is the sweep's, 16 wide, with the options that reach most of them. Python is nearly all of its time, so a real
model's ratio is smaller. The method is that of overhead.py; the baseline is Megatron with no patch at all, whose
router needs TransformerEngine on 0.13 to 0.16.
"""

from __future__ import annotations

import argparse
import functools
import os
import time
import warnings
from multiprocessing.connection import Connection

from benchmarks.overhead import report, step_times


def serve_steps(options: list[str], numerics: str, connection: Connection, patched: bool) -> None:
    import torch

    os.environ.update(MCOMPAT_DEVICE="cuda" if torch.cuda.is_available() else "cpu", MCOMPAT_NUMERICS=numerics)
    os.environ["MCOMPAT_DISABLE"] = "" if patched else "all"
    import mcompat.auto  # noqa: F401
    from tests.sweep import cells, step

    torch.set_num_threads(1)
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    step.initialize(cell := cells.cell(*options))
    _, optimizer, run_schedule = step.trainer(cell, step.build(cell))
    for group in optimizer.param_groups:
        group["lr"] = 0.0  # so that both sides keep the same routes, and do the same work
    clock = time.perf_counter if torch.cuda.is_available() else time.process_time
    while connection.recv():
        began = clock()
        run_schedule()
        optimizer.step()
        connection.send((clock() - began, []))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6, help="pairs of processes")
    parser.add_argument("--steps", type=int, default=60, help="in each round")
    parser.add_argument("--options", nargs="+", default=["aux_loss", "z-loss", "mtp", "per-token"], help="of the sweep")
    args = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    warnings.simplefilter("ignore")
    for numerics in ("none", "0.21"):
        times, _ = step_times(args.rounds, functools.partial(serve_steps, args.options, numerics), args.steps)
        report(f"MCOMPAT_NUMERICS={numerics}", times, 1.01)


if __name__ == "__main__":
    main()
