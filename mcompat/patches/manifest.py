"""Every patch, in the order of application: of two wrappers on one target, the later is the outer."""

from __future__ import annotations

import dataclasses
import importlib
import inspect
from collections.abc import Iterator

from mcompat.engine import Patch

# Each subject lists its files, in order, as FILES in its __init__.py.
_SUBJECTS = (
    "device",
    "backend",
    "utils",
    "config",
    "te",
    "distributed",
    "training",
    "recompute",
    "layers",
    "moe",
    "pipeline",
    "groups",
    "model",
    "inference",
    "rotary",
    "attention",
    "mtp",
    "optimizer",
    "timers",
    "checkpoint",
    "bridges",
    "frameworks",
)


def _declared_in(subject: str) -> Iterator[Patch]:
    package = importlib.import_module(f"mcompat.patches.{subject}")
    for file in package.FILES:
        module = importlib.import_module(f"{package.__name__}.{file}")
        for patch in getattr(module, "PATCHES", None) or (module.PATCH,):
            doc = inspect.cleandoc(patch.doc or module.__doc__ or "")
            yield dataclasses.replace(patch, doc=doc, subject=subject)


PATCHES = tuple(patch for subject in _SUBJECTS for patch in _declared_in(subject))
