"""Run every session tagged `ci`, several at a time. nox itself runs them one by one."""

from __future__ import annotations

import collections
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import nox

from matrix.environments import ROOT

_NOX = (sys.executable, "-m", "nox", "--noxfile", str(ROOT / "noxfile.py"))
_LONG = ("checkpoints", "core", "selftests")  # started first, so that no core is idle at the end
_PYTEST_SUMMARY = re.compile(r"^=* ?\d+ (?:passed|failed).* in [\d.]+s", re.MULTILINE)


def _sessions() -> list[str]:
    listing = subprocess.run([*_NOX, "--list", "--json", "--tags", "ci"], capture_output=True, text=True, check=True)
    entries = sorted(json.loads(listing.stdout), key=lambda entry: entry["name"] not in _LONG)
    return [entry["session"] for entry in entries]


def _run(name: str) -> collections.Counter[str]:
    began = time.monotonic()
    result = subprocess.run([*_NOX, "--session", name], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    counts: collections.Counter[str] = collections.Counter()
    for summary in _PYTEST_SUMMARY.findall(result.stdout):
        counts.update({kind: int(count) for count, kind in re.findall(r"(\d+) (passed|failed)", summary)})
    # nox exits with 0 for a session that it skipped.
    if result.returncode or not re.search(r"Session .* was successful", result.stdout):
        counts["failed"] = counts["failed"] or 1
        print(result.stdout)
    verdict = "FAILED" if counts["failed"] else "ok"
    print(f"{verdict:<6} {name:<44} {counts['passed']:>4} tests {time.monotonic() - began:>5.0f} s", flush=True)
    return counts


@nox.session
def ci(session: nox.Session) -> None:
    """Everything that CI runs, one session for each core of the machine."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        total = sum(pool.map(_run, _sessions()), collections.Counter())
    print(f"{total['passed']} passed, {total['failed']} failed", flush=True)
    if total["failed"]:
        session.error("a session failed; run it alone with nox -s NAME")
