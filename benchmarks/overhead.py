"""What the patches cost, as ratios from one run: `python benchmarks/overhead.py`, with Megatron installed.

The two variants take turns. The ratio is the median over the rounds, shown with its quartiles.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

Pairs = list[tuple[float, float]]


def in_turns(without: Callable[[], float], with_: Callable[[], float], rounds: int) -> Pairs:
    """Each round's two times. The order alternates, so that neither always runs on the other's warm caches."""
    without(), with_()
    return [(without(), with_()) if index % 2 else (with_(), without())[::-1] for index in range(rounds)]


def interpreter(code: str) -> Callable[[], float]:
    def run() -> float:
        began = time.perf_counter()
        subprocess.run([sys.executable, "-W", "ignore", "-c", code], check=True, stderr=subprocess.DEVNULL)
        return time.perf_counter() - began

    return run


def step_times(rounds: int) -> tuple[Pairs, bool]:
    """The step time of the selftest's two-layer model without and with the patches, and whether all losses agree.

    Both run in this process, with the patches switched in between: two processes differ by more than the effect.
    """
    import torch

    import mcompat
    from mcompat.selftest import models, passes
    from mcompat.selftest.layout import Layout

    os.environ["MCOMPAT_DEVICE"] = "cuda" if torch.cuda.is_available() else "cpu"
    fixes = [status.id for status in mcompat.apply() if status.id != "cpu-device"]
    torch.set_num_threads(1)
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    models.initialize(Layout())
    tokens = models.random_tokens(64)

    def variant(skip: list[str], losses: list[float]) -> Callable[[], float]:
        mcompat.apply(skip=skip)
        trainer = models.make_trainer(models.make_model())

        def step() -> float:
            began = time.perf_counter()
            losses.extend(passes.language_model_losses(trainer, tokens, steps=1))
            return time.perf_counter() - began

        def run() -> float:
            mcompat.apply(skip=skip)
            return min(step() for _ in range(10))

        return run

    without, with_ = [], []
    times = in_turns(variant(fixes, without), variant([], with_), rounds)
    torch.distributed.destroy_process_group()
    return times, without == with_


def report(what: str, pairs: Pairs, limit: float) -> None:
    low, ratio, high = statistics.quantiles([with_ / without for without, with_ in pairs])
    baseline = statistics.median(without for without, _ in pairs)
    print(f"{what:<22} {baseline * 1e3:8.1f} ms without, ratio {ratio:.3f} ({low:.3f} to {high:.3f}), limit {limit}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10, help="imports of Megatron; the cheap rows take many more")
    rounds = parser.parse_args().rounds
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    report("import mcompat.auto", in_turns(interpreter("pass"), interpreter("import mcompat.auto"), 10 * rounds), 1.5)
    imports = [interpreter("import megatron.core"), interpreter("import mcompat.auto, megatron.core")]
    report("import megatron.core", in_turns(*imports, rounds), 1.03)
    times, identical = step_times(6 * rounds)
    report("training step", times, 1.01)
    print("losses are", "bit-identical" if identical else "DIFFERENT")
    sys.exit(not identical)


if __name__ == "__main__":
    main()
