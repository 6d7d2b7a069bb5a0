"""What `mcompat scan` costs, as ratios from one run: `python benchmarks/scan.py PATH_OF_A_PACKAGE`.

It scans 1, 2 and 4 copies of the package, and compares with Python's own parser on the same files. Times are CPU
seconds, the best of several rounds, which other load on the machine disturbs least.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

PARSE = (
    "import ast, pathlib, sys\nfor file in pathlib.Path(sys.argv[1]).rglob('*.py'):\n    ast.parse(file.read_bytes())"
)


def cost(*arguments: str) -> tuple[float, float]:
    """CPU seconds and peak megabytes of one Python process."""
    process = subprocess.Popen([sys.executable, "-W", "ignore", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in (0, 1):
        raise SystemExit(f"{arguments} ended with {process.returncode}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def copy(package: Path, into: Path, name: str) -> int:
    """A renamed copy that imports from itself, so that no work is shared between copies. Returns its lines."""
    own_imports = re.compile(rb"\b(from|import) " + re.escape(package.name.encode()) + rb"\b")
    lines = 0
    for file in package.rglob("*.py"):
        target = into / name / file.relative_to(package)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(source := own_imports.sub(rb"\1 " + name.encode(), file.read_bytes()))
        lines += source.count(b"\n")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print("copies    lines  seconds  against 1 copy  against parsing  peak MB")
    first = None
    for copies in (1, 2, 4):
        with tempfile.TemporaryDirectory() as folder:
            lines = sum(copy(args.package.resolve(), Path(folder), f"copy{index}") for index in range(copies))
            seconds, peak = min(cost("-m", "mcompat", "scan", folder, "--to", "all") for _ in range(args.rounds))
            parsing, _ = min(cost("-c", PARSE, folder) for _ in range(args.rounds))
        first = first or seconds
        print(f"{copies:6} {lines:8} {seconds:8.1f} {seconds / first:15.2f} {seconds / parsing:16.1f} {peak:8.0f}")


if __name__ == "__main__":
    main()
