"""Run every check and gather the report. A check that crashes becomes a finding."""

from __future__ import annotations

import dataclasses
import os
import platform
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from mcompat import __version__
from mcompat._settings import SETTINGS
from mcompat.doctor import commands
from mcompat.doctor.checks import CHECKS
from mcompat.doctor.environment import PACKAGES, Environment
from mcompat.doctor.origins import import_root
from mcompat.doctor.records import SCHEMA, Finding, Report

_SETTINGS = (*SETTINGS, "MEGATRON_LM_PATH", "PYTHONPATH")


@contextmanager
def guarded(report: Report, subject: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        report.findings.append(
            Finding(
                "check-crashed",
                "error",
                subject,
                f"The check of {subject} crashed, so a problem there may have gone unseen.",
                [f"{type(error).__name__}: {error}", f"at {frame.filename}:{frame.lineno}"],
                "Repair the file that the error names, if any. Otherwise report a bug in mcompat with this output.",
                commands.mcompat("doctor", "--markdown"),
            )
        )


def _mind_the_path(finding: Finding, report: Report) -> Finding:
    """Installing a release changes nothing while a source tree on the path comes before it."""
    for package in report.packages:
        if package.kind in ("checkout", "folder") and f" {package.name}==" in (finding.command or ""):
            first = f"First take {import_root(package.name, package.path)} off the path, or it will still be preferred."
            return dataclasses.replace(finding, remedy=f"{finding.remedy} {first}")
    return finding


def collect(environment: Environment) -> Report:
    python = {
        "version": platform.python_version(),
        "executable": sys.executable,
        "platform": f"{sys.platform}-{platform.machine()}",
    }
    report = Report(SCHEMA, __version__, python, {name: os.environ[name] for name in _SETTINGS if os.environ.get(name)})
    for name in PACKAGES:
        with guarded(report, name):
            if package := environment.package(name):
                report.packages.append(package)
    with guarded(report, "the patches"):
        report.patches.extend(decision.status for decision in environment.decisions.values())
    for check in CHECKS:
        with guarded(report, check.__name__.replace("_", " ")):
            report.findings.extend(_mind_the_path(finding, report) for finding in check(environment))
    return report
