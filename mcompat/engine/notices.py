"""Warnings that a process gives once, however often their cause recurs."""

from __future__ import annotations

import warnings

from mcompat.errors import MCompatWarning

_given: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _given:
        _given.add(message)
        warnings.warn(message, MCompatWarning, stacklevel=2)


def corrected(patch_id: str, fault: str) -> None:
    """For a correction to call where it changes a number. `fault` says what would have happened."""
    warn_once(f"mcompat patch {patch_id!r} corrects this run: without it, {fault}.")
