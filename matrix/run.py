"""Helpers that the session modules share."""

from __future__ import annotations

import os
import sys
from pathlib import Path

import nox

from matrix.environments import ROOT

# The checkout goes first on the path, so that child processes test it even if the environment is shared.
# Some tests build environments, with the uv that was installed beside nox.
ENV = {
    "PYTHONPATH": str(ROOT),
    "PYTHONDONTWRITEBYTECODE": None,
    "PATH": os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)]),
}


def python(session: nox.Session, interpreter: Path, *args: str) -> None:
    session.run(str(interpreter), *args, env=ENV, external=True)


def pytest(session: nox.Session, interpreter: Path, *paths: str, slow: bool = False) -> None:
    """Run `paths`, or whatever was given after `--`. Slow tests run with `slow` or `-- -m ""`."""
    named = any(Path(argument.partition("::")[0]).exists() for argument in session.posargs if argument)
    marks = () if slow else ("-m", "not slow")
    python(session, interpreter, "-m", "pytest", "-q", *marks, *(() if named else paths), *session.posargs)
