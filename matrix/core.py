"""Lint, the tests that need no Megatron, and one row for each megatron-core release."""

from __future__ import annotations

import nox

from matrix import environments, run
from mcompat.versions.table import CORE_RELEASES, ERA_ROW, PYTHONS

each_core = nox.parametrize("version", CORE_RELEASES, ids=CORE_RELEASES)
# All eleven do not fit CI's time. `tested_releases` still runs the selftest on the other two.
_IN_CI = [version for version in CORE_RELEASES if not version.startswith(("0.17.", "0.20."))]


@nox.session(tags=["ci"])
def lint(session: nox.Session) -> None:
    """ruff on everything, mypy on the package."""
    python = environments.plain("lint", "3.11", ["ruff", "mypy"])
    run.python(session, python, "-m", "ruff", "check", ".")
    run.python(session, python, "-m", "ruff", "format", "--check", ".")
    run.python(session, python, "-m", "mypy")


@nox.session
@nox.parametrize("interpreter", run.tiers(PYTHONS, in_ci=(PYTHONS[0], PYTHONS[-1])))  # `core` runs on the others
def unit(session: nox.Session, interpreter: str) -> None:
    """The tests that need neither torch nor Megatron."""
    run.pytest(session, environments.plain(f"unit-{interpreter}", interpreter, environments.TEST_TOOLS), "tests/unit")


@nox.session
@nox.parametrize("version", run.tiers(CORE_RELEASES, in_ci=_IN_CI))
def core(session: nox.Session, version: str) -> None:
    """The contract, the patches and the selftest on one megatron-core release."""
    run.pytest(session, environments.core(version), "tests/core")


@nox.session(tags=["full"])
def era(session: nox.Session) -> None:
    """The oldest core on the torch and numpy of its time."""
    python = environments.row("core-era", ERA_ROW.stack, [f"megatron-core=={ERA_ROW.core}"])
    run.pytest(session, python, "tests/core")


@nox.session
def selftest(session: nox.Session) -> None:
    """`mcompat selftest` on megatron-core 0.16; its options go after `--`."""
    run.python(session, environments.core("0.16.1"), "-m", "mcompat", "selftest", *session.posargs)
