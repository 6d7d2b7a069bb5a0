"""The process-wide engine, bound to the manifest, and the public functions that drive it."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Iterable

from mcompat import _settings, _trigger
from mcompat.engine.engine import Engine
from mcompat.engine.notices import warn_once
from mcompat.engine.selection import CPU_DEVICE, TORCH_BACKEND, Selection, parse_ids
from mcompat.engine.status import PatchStatus
from mcompat.patches.manifest import PATCHES
from mcompat.versions.locate import installed

ENGINE = Engine(PATCHES)


def start(device_only: bool = False) -> None:
    """What `import mcompat.auto` does, once there is a reason to."""
    _select(only=() if device_only else None, skip=None, strict=None, automatic=True)


def apply(
    only: Iterable[str] | str | None = None,
    skip: Iterable[str] | str | None = None,
    strict: bool | None = None,
    numerics: str | None = None,
) -> list[PatchStatus]:
    """Apply patches to the modules imported so far, and to the others when they are imported.

    `only` turns on just the patches named, opt-in ones included; patches that are already on stay on.
    `skip` turns patches off. With `strict` (default: MCOMPAT_STRICT), a patch that fails raises `PatchError`
    instead of warning; a patch named in `only` always does. A patch that another tool replaced is put back.
    `numerics="0.21"` (default: MCOMPAT_NUMERICS) turns on every alignment, and `"none"` turns them off again.
    """
    _select(only, skip, strict, automatic=False, numerics=numerics)
    return status()


def revert() -> None:
    """Undo every patch and remove the import hook.

    A patch that another tool has wrapped stays, because undoing it would remove their wrapper too. `PatchError`
    names such patches after the others are undone.
    """
    _trigger.disarm()
    ENGINE.revert()


def status() -> list[PatchStatus]:
    """Each patch's state and the reason for it. Imports neither torch nor Megatron."""
    if _trigger.armed():
        start()
        if any(each.state == "applied" for each in ENGINE.status()) and "megatron.core" in sys.modules:
            ENGINE.report_lost_hook("Megatron")
    return ENGINE.status()


def backend_in_use() -> str | None:
    """What serves TransformerEngine's layer spec in this process: "torch", "transformer-engine", or nothing."""
    if _trigger.armed():
        start()
    if ENGINE.selection.why_off(next(patch for patch in PATCHES if patch.id == TORCH_BACKEND)) is None:
        return "torch"
    return "transformer-engine" if installed("transformer-engine") else None


def _select(
    only: Iterable[str] | str | None,
    skip: Iterable[str] | str | None,
    strict: bool | None,
    automatic: bool,
    numerics: str | None = None,
) -> None:
    for message in _settings.unknown_names(os.environ).values():
        warn_once(message)
    selection = ENGINE.selection.with_environment(os.environ, PATCHES)
    named = None if only is None else parse_ids(only, PATCHES, "only=")
    skipped = parse_ids(skip or (), PATCHES, "skip=")
    selection = selection.with_request(named, skipped, strict, keep_skipped=automatic)
    if numerics is not None:
        release = _settings.read("MCOMPAT_NUMERICS", {"MCOMPAT_NUMERICS": str(numerics)}, shown_as="numerics")
        selection = dataclasses.replace(selection, numerics=release is not None)
    if _trigger.armed():
        selection = selection.with_request(None, frozenset(), None, keep_skipped=True)
    _trigger.disarm()
    _hand_device_to_children(selection)
    ENGINE.apply(selection)


def _hand_device_to_children(selection: Selection) -> None:
    # Megatron spawns checkpoint writers, which never import the caller's `mcompat.auto`.
    if selection.asked_by_name(CPU_DEVICE):
        os.environ["MCOMPAT_DEVICE"] = "cpu"
        os.environ.setdefault("MCOMPAT_AUTO", _settings.DEVICE_ONLY)
