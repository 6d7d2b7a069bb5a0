"""Profiler ranges that cost nothing until they are turned on."""

from __future__ import annotations

import sys
from types import SimpleNamespace

import torch

_profiling = SimpleNamespace(enabled=False)


def configure_nvtx_profiling(enabled: bool) -> None:
    _profiling.enabled = enabled


def nvtx_range_push(msg: str | None = None, suffix: str | None = None) -> None:
    """Open a range, named after the calling function unless `msg` is given."""
    if _profiling.enabled:
        caller = sys._getframe(1)
        name = f"{caller.f_globals['__name__']}.{caller.f_code.co_name}" if msg is None else msg
        torch.cuda.nvtx.range_push(name if suffix is None else f"{name}.{suffix}")


def nvtx_range_pop(msg: str | None = None, suffix: str | None = None) -> None:
    """Close the innermost range."""
    if _profiling.enabled:
        torch.cuda.nvtx.range_pop()
