"""Run the selftest on every release and check that the numbers agree."""

from __future__ import annotations

import json
import os
import subprocess

import nox

from matrix import agreement, environments
from mcompat.versions.table import CORE_RELEASES


def _report(version: str, *options: str) -> dict:
    command = [environments.core(version), "-m", "mcompat", "selftest", "--json", *options]
    env = {**os.environ, "PYTHONPATH": str(environments.ROOT), "PYTHONDONTWRITEBYTECODE": ""}
    return json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE).stdout)


@nox.session(tags=["ci"])
def selftests(session: nox.Session) -> None:
    """`mcompat selftest` on all releases, with the same losses on each. Its options go after `--`."""
    reports = [_report(version, *session.posargs) for version in CORE_RELEASES]
    print(agreement.table(reports))
    if not agreement.holds(reports):
        session.error("a stage failed, or the releases disagree")
