"""What the patches cost, as ratios from one run: `python benchmarks/overhead.py`, with Megatron installed.

Variants take turns, and each is judged by its fastest round, which other load on the machine disturbs least.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable


def fastest(variants: list[Callable[[], float]], rounds: int) -> list[float]:
    return [min(times) for times in zip(*([run() for run in variants] for _ in range(rounds)), strict=True)]


def interpreter(code: str) -> Callable[[], float]:
    def run() -> float:
        began = time.perf_counter()
        subprocess.run([sys.executable, "-W", "ignore", "-c", code], check=True, stderr=subprocess.DEVNULL)
        return time.perf_counter() - began

    return run


def step_times(rounds: int) -> tuple[list[float], bool]:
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
            return min(step() for _ in range(20))

        return run

    without, with_ = [], []
    times = fastest([variant(fixes, without), variant([], with_)], rounds)
    torch.distributed.destroy_process_group()
    return times, without == with_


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
    times, identical = step_times(4 * rounds)
    report("training step", times, 1.01)
    print("losses are", "bit-identical" if identical else "DIFFERENT")
    sys.exit(not identical)


if __name__ == "__main__":
    main()
