"""The sessions that run other sessions, several at a time. nox itself runs them one by one."""

from __future__ import annotations

import collections
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import nox

from matrix import changed, run
from matrix.environments import ROOT

_NOX = (sys.executable, "-m", "nox", "--noxfile", str(ROOT / "noxfile.py"))
_LONG = ("checkpoints", "checkpoint_pairs", "every_release", "core")  # started first, so that no core idles at the end
_PYTEST_SUMMARY = re.compile(r"^=* ?\d+ (?:passed|failed).* in [\d.]+s", re.MULTILINE)

Job = Sequence[str]  # a session's name and its arguments


def _tagged(*tags: str) -> list[Job]:
    listing = subprocess.run([*_NOX, "--list", "--json", "--tags", *tags], capture_output=True, text=True, check=True)
    entries = sorted(json.loads(listing.stdout), key=lambda entry: entry["name"] not in _LONG)
    return [[entry["session"]] for entry in entries]


def _run(job: Job) -> collections.Counter[str]:
    (name, *arguments), began = job, time.monotonic()
    command = [*_NOX, "--session", name, "--", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    counts = collections.Counter(cpu=round(usage.ru_utime + usage.ru_stime))
    for summary in _PYTEST_SUMMARY.findall(output):
        counts.update({kind: int(count) for count, kind in re.findall(r"(\d+) (passed|failed)", summary)})
    # nox exits with 0 for a session that it skipped.
    if status or not re.search(r"Session .* was successful", output):
        counts["failed"] = counts["failed"] or 1
        print(output)
    verdict = "FAILED" if counts["failed"] else "ok"
    cost = f"{time.monotonic() - began:>5.0f} s {counts['cpu']:>5} s of CPU"
    print(f"{verdict:<6} {name:<44} {counts['passed']:>4} tests {cost}", flush=True)
    return counts


def _run_all(session: nox.Session, jobs: Sequence[Job]) -> None:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        total = sum(pool.map(_run, jobs), collections.Counter())
    print(f"{total['passed']} passed, {total['failed']} failed, in {total['cpu']} s of CPU", flush=True)
    if total["failed"]:
        session.error("a session failed; run it alone with nox -s NAME")


@nox.session
def ci(session: nox.Session) -> None:
    """Everything that CI runs, one session for each core of the machine."""
    _run_all(session, _tagged("ci"))


@nox.session
def full(session: nox.Session) -> None:
    """The sessions tagged `ci` or `full`, with their slow tests: all that needs neither a GPU nor a checkout."""
    os.environ[run.SLOW] = "1"
    _run_all(session, _tagged("ci", "full"))


@nox.session
def quick(session: nox.Session) -> None:
    """Lint, the unit tests, and the tests of the patches named after `--`, or of those with uncommitted changes."""
    _run_all(session, [*changed.jobs(session), ["lint"], ["unit(3.11)"]])
