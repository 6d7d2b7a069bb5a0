"""How long `mcompat doctor` takes in this environment: `python benchmarks/doctor.py`. Fails above 0.5 s."""

from __future__ import annotations

import resource
import subprocess
import sys
import time

LIMIT_SECONDS = 0.5
ROUNDS = 15
BARE, DOCTOR = "bare interpreter", "mcompat doctor"
COMMANDS = {
    BARE: ["-c", "pass"],
    DOCTOR: ["-m", "mcompat", "doctor"],
    "mcompat doctor --json": ["-m", "mcompat", "doctor", "--json"],
    "mcompat patches": ["-m", "mcompat", "patches"],
}


def children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def seconds(arguments: list[str]) -> tuple[float, float]:
    """Wall time and CPU time."""
    began, used = time.perf_counter(), children_cpu()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if done.stderr or "check-crashed" in done.stdout:  # exit code 1 is a finding, which takes no less time
        sys.exit(done.stderr or done.stdout)
    return time.perf_counter() - began, children_cpu() - used


def main() -> int:
    rounds = [{name: seconds(arguments) for name, arguments in COMMANDS.items()} for _ in range(ROUNDS)]
    fastest = {name: min(times[name] for times in rounds) for name in COMMANDS}  # least disturbed by other load
    for name, (wall, cpu) in fastest.items():
        print(f"{name:<24}{wall:6.3f} s, {cpu:.3f} s of CPU, {cpu / fastest[BARE][1]:4.1f} times a bare start's")
    return int(fastest[DOCTOR][0] > LIMIT_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
