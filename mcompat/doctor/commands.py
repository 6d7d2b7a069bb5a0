"""Remedies as shell lines for the very interpreter that the doctor runs in."""

from __future__ import annotations

import shlex
import shutil
import sys

from mcompat.versions.locate import find_spec
from mcompat.versions.table import CORE, MBRIDGE, MEGATRON_BRIDGE

# Their declared dependencies would move torch, numpy or each other.
_WITHOUT_DEPENDENCIES = (CORE, MEGATRON_BRIDGE, MBRIDGE, "mcore-bridge")

# On PyPI these names belong to unrelated projects, so no remedy may install them by name.
NOT_ON_PYPI = ("apex", "mcore-adapter", "mindspeed", "slime")


def python(*args: str) -> str:
    return shlex.join([sys.executable, *args])


def mcompat(*args: str) -> str:
    return python("-m", "mcompat", *args)


def pip(verb: str, *args: str) -> str:
    if find_spec("pip") is None and shutil.which("uv"):
        return shlex.join(["uv", "pip", verb, "--python", sys.executable, *args])
    return python("-m", "pip", verb, *args)


def install(package: str, range_: str = "") -> str:
    return pip("install", *(["--no-deps"] if package in _WITHOUT_DEPENDENCIES else []), package + range_)


def reinstall(package: str, version: str | None) -> str:
    return pip("install", "--no-deps", "--force-reinstall", f"{package}=={version}" if version else package)
