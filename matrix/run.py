"""Helpers that the session modules share."""

from __future__ import annotations

import os
import sys
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

import nox

from matrix.environments import ROOT

# The checkout goes first on the path, so that child processes test it even if the environment is shared.
# Some tests build environments, with the uv that was installed beside nox.
ENV = {
    "PYTHONPATH": str(ROOT),
    "PYTHONDONTWRITEBYTECODE": None,
    "PATH": os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)]),
}
SLOW = "MCOMPAT_TEST_SLOW"  # set by `nox -s full`


def tiers(names: Sequence[str], in_ci: Container[str], values: Sequence[object] = ()) -> list[Any]:
    """Parameters for a session: those named in `in_ci` run in CI, and all of them in `nox -s full`."""
    pairs = zip(names, values or names, strict=True)
    return [nox.param(value, id=name, tags=["ci" if name in in_ci else "full"]) for name, value in pairs]


def python(session: nox.Session, interpreter: Path, *args: str) -> None:
    session.run(str(interpreter), *args, env=ENV, external=True)


def pytest(session: nox.Session, interpreter: Path, *paths: str, slow: bool = False) -> None:
    """Run `paths`, or whatever was given after `--`. Slow tests run with `slow`, `-- -m ""` or `nox -s full`."""
    named = any(Path(argument.partition("::")[0]).exists() for argument in session.posargs if argument)
    marks = () if slow or os.environ.get(SLOW) else ("-m", "not slow")
    python(session, interpreter, "-m", "pytest", "-q", *marks, *(() if named else paths), *session.posargs)
