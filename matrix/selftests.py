"""Run the selftest on every release and check that the numbers agree."""

from __future__ import annotations

import itertools
import json
import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path

import nox
from packaging.version import Version

from matrix import agreement, environments
from mcompat.versions.table import CORE, CORE_RELEASES, CORE_ROWS, Stack


def _output(python: Path, *arguments: str | Path) -> str:
    env = {**os.environ, "PYTHONPATH": str(environments.ROOT), "PYTHONDONTWRITEBYTECODE": ""}
    return subprocess.run([python, *arguments], env=env, stdout=subprocess.PIPE, text=True).stdout


def _judge(session: nox.Session, reports: list[dict]) -> None:
    print(agreement.table(reports))
    for report in reports:
        for stage in report["stages"]:
            if stage["error"]:
                print(f"{report['versions'][CORE]}, {stage['name']}: {stage['error']}")
    if not agreement.holds(reports):
        session.error("a stage failed, or the releases disagree")


def _stack(release: str) -> Stack:
    """That of the release's own series, or of the newest before it."""
    series = Version(release).release[:2]
    return [row.stack for row in CORE_ROWS if Version(row.core).release[:2] <= series][-1]


def _forked(session: nox.Session, installs: Mapping[str, Path]) -> None:
    """`installs` maps releases to environments that hold them."""
    reports = []
    for stack, releases in itertools.groupby(installs, _stack):
        folders = [environments.site_packages(installs[release]) for release in releases]
        lines = _output(environments.stack(stack), "-m", "tests.releases.selftest", *folders).splitlines()
        if len(lines) != len(folders):
            session.error(f"the selftest crashed on {folders[len(lines)]}")
        reports += map(json.loads, lines)
    _judge(session, reports)


def _published(session: nox.Session) -> list[str]:
    """Every final release in the index, from the oldest that is tested."""
    pip = environments.plain("pip", CORE_ROWS[-1].stack.python, ["pip"], project=False)
    listing = re.search(r"Available versions: (.*)", _output(pip, "-m", "pip", "index", "versions", CORE))
    if not listing:
        session.error(f"pip could not list the releases of {CORE}")
    return sorted((v for v in listing[1].split(", ") if Version(v) >= Version(CORE_RELEASES[0])), key=Version)


@nox.session(tags=["full"])
def selftests(session: nox.Session) -> None:
    """`mcompat selftest` on the tested releases, with the same losses on each. Its options go after `--`."""
    command = ("-m", "mcompat", "selftest", "--json", *session.posargs)
    _judge(session, [json.loads(_output(environments.core(version), *command)) for version in CORE_RELEASES])


@nox.session(tags=["ci"])
def tested_releases(session: nox.Session) -> None:
    """The selftest's stages on the tested releases, in forks of one process, with the same losses on each."""
    _forked(session, {version: environments.core(version) for version in CORE_RELEASES})


@nox.session(tags=["full"])
def every_release(session: nox.Session) -> None:
    """The same on every published release, or on those named after `--`."""
    releases = session.posargs or _published(session)
    wheel = {v: environments.layer(f"core-{v}", _stack(v).python, ["--no-deps", f"{CORE}=={v}"]) for v in releases}
    _forked(session, wheel)
