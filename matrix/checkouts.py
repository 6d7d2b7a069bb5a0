"""Projects without a wheel, which a session takes from a checkout that an environment variable names."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

import nox

from matrix.environments import HOME

_PACKAGES = {"ROLL": "mcore_adapter/src/mcore_adapter", "slime": "slime", "MindSpeed": "mindspeed"}


def named(session: nox.Session, name: str, holds: str = "") -> Path:
    variable = f"{name.upper().replace('-', '_')}_CHECKOUT"
    folder = Path(os.environ.get(variable, ""), holds)
    if variable not in os.environ or not folder.exists():
        session.error(f"set {variable} to a checkout of {name}" + (holds and f", the folder that holds {holds}"))
    return folder.resolve()


def package_root(session: nox.Session, name: str) -> Path:
    """The folder to put on the path."""
    return named(session, name, _PACKAGES[name]).parent


def megatron_lm(session: nox.Session, revision: str, folders: Sequence[str] = ("megatron",)) -> Path:
    """The scripts at the top of one revision of a Megatron-LM clone, and these of its folders."""
    clone = named(session, "Megatron-LM")
    target = HOME / "-".join(["megatron-lm", revision, *folders]).replace("/", "-")

    def git(*arguments: str) -> bytes:
        return subprocess.run(["git", "-C", clone, *arguments], check=True, stdout=subprocess.PIPE).stdout

    if not (target / "done").exists():
        target.mkdir(parents=True, exist_ok=True)
        for folder in folders:
            (target / folder).mkdir(parents=True, exist_ok=True)
            subprocess.run(
                ["tar", "x", "-C", target / folder], input=git("archive", f"{revision}:{folder}"), check=True
            )
        for name in git("ls-tree", "--name-only", revision).decode().splitlines():
            if name.endswith(".py"):
                (target / name).write_bytes(git("show", f"{revision}:{name}"))
        (target / "done").touch()
    return target
