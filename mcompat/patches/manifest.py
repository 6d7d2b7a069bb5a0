"""Every patch, in the order of application: of two wrappers on one target, the later is the outer."""

from __future__ import annotations

import dataclasses
import importlib
import inspect
from collections.abc import Iterator

from mcompat.engine import Patch

_SUBJECTS = (
    "device",
    "optional",
    "moved",
    "config",
    "pipeline",
    "groups",
    "model",
    "rotary",
    "packed",
    "optimizer",
    "timers",
    "upstream",
    "checkpoint",
    "bridges",
    "clients",
)
_FILES = [
    f"{subject}.{file}" for subject in _SUBJECTS for file in importlib.import_module(f"mcompat.patches.{subject}").FILES
]


def _declared_in(file: str) -> Iterator[Patch]:
    module = importlib.import_module(f"mcompat.patches.{file}")
    for patch in getattr(module, "PATCHES", None) or (module.PATCH,):
        doc = inspect.cleandoc(patch.doc or module.__doc__ or "")
        yield dataclasses.replace(patch, doc=doc, subject=file.partition(".")[0])


PATCHES = tuple(patch for file in _FILES for patch in _declared_in(file))
