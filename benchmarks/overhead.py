"""What the patches cost, as ratios from one run: `python benchmarks/overhead.py`, with Megatron installed.

The two variants take turns on one core. The ratio is the median over the rounds, shown with its quartiles.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

Pairs = list[tuple[float, float]]
Server = Callable[[Connection, bool], None]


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


def side_by_side(without: str, with_: str, rounds: int) -> Pairs:
    """Each round's two CPU times. The programs share one core, and so meet the same drift in its speed.

    CPython maps and unmaps memory whenever its call stack crosses a 16 kB boundary. Where the boundaries happen to
    fall moves an import's time by several percent either way, so each round starts from another depth.
    """

    def start(code: str, depth: int) -> subprocess.Popen[bytes]:
        code = f"def descend(depth):\n    descend(depth - 1) if depth else exec({code!r})\ndescend({depth})"
        return subprocess.Popen([sys.executable, "-W", "ignore", "-c", code], stderr=subprocess.DEVNULL)

    def cpu_seconds(process: subprocess.Popen[bytes]) -> float:
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise SystemExit(f"{process.args} ended with {process.returncode}")
        return usage.ru_utime + usage.ru_stime

    interpreter(with_)()  # compiles and caches the files
    started = ((start(without, depth), start(with_, depth)) for depth in range(0, 160, max(160 // rounds, 1)))
    return [(cpu_seconds(first), cpu_seconds(second)) for first, second in started]


def serve_steps(connection: Connection, patched: bool) -> None:
    """Train the selftest's two-layer model, a step for each request. Answers with the step's time and loss."""
    import torch

    import mcompat
    from mcompat.selftest import models, passes
    from mcompat.selftest.layout import Layout

    os.environ["MCOMPAT_DEVICE"] = "cuda" if torch.cuda.is_available() else "cpu"
    fixes = [status.id for status in mcompat.apply() if status.id != "cpu-device"]
    mcompat.apply(skip=[] if patched else fixes)
    torch.set_num_threads(1)
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    models.initialize(Layout())
    tokens, trainer = models.random_tokens(64), models.make_trainer(models.make_model())
    while connection.recv():
        began = time.perf_counter()
        losses = passes.language_model_losses(trainer, tokens, steps=1)
        connection.send((time.perf_counter() - began, losses))
    torch.distributed.destroy_process_group()


@contextlib.contextmanager
def trainer(serve: Server, patched: bool, losses: list[float]) -> Iterator[Callable[[], float]]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=serve, args=(theirs, patched), daemon=True)
    process.start()
    theirs.close()

    def step() -> float:
        ours.send(True)
        seconds, new = ours.recv()
        losses.extend(new)
        return seconds

    yield step
    ours.send(False)
    process.join()


def step_times(rounds: int, serve: Server = serve_steps, steps_a_round: int = 200) -> tuple[Pairs, bool]:
    """Each round's median step without and with the patches, and whether all losses agree.

    A machine's speed drifts within a second, so two processes alternate step by step. Two processes also differ by
    more than the effect, so each round has new ones.
    """
    import torch  # noqa: F401  (once, before the forks)

    pairs, without, with_ = [], [], []
    for _ in range(rounds):
        with trainer(serve, False, without) as unpatched, trainer(serve, True, with_) as patched:
            steps = in_turns(unpatched, patched, steps_a_round)
        baseline = statistics.median(first for first, _ in steps)
        pairs.append((baseline, baseline * statistics.median(second / first for first, second in steps)))
    return pairs, without == with_


def report(what: str, pairs: Pairs, limit: float) -> None:
    low, ratio, high = statistics.quantiles([with_ / without for without, with_ in pairs])
    baseline = statistics.median(without for without, _ in pairs)
    print(f"{what:<22} {baseline * 1e3:8.1f} ms without, ratio {ratio:.3f} ({low:.3f} to {high:.3f}), limit {limit}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10, help="pairs of processes; the first row takes many more")
    rounds = parser.parse_args().rounds
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # cores differ too
    warnings.simplefilter("ignore")
    report("import mcompat.auto", in_turns(interpreter("pass"), interpreter("import mcompat.auto"), 10 * rounds), 1.5)
    imports = side_by_side("import megatron.core", "import mcompat.auto, megatron.core", rounds)
    report("import megatron.core", imports, 1.03)
    times, identical = step_times(rounds)
    report("training step", times, 1.01)
    print("losses are", "bit-identical" if identical else "DIFFERENT")
    sys.exit(not identical)


if __name__ == "__main__":
    main()
