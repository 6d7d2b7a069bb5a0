"""Megatron uses these packages wherever they import, and they have kernels for GPUs only."""

from __future__ import annotations

import functools
import sys
from typing import Any

from mcompat.engine import Journal, warn_once
from mcompat.versions.locate import find_spec

_PACKAGES = ("transformer_engine", "apex", "amp_C", "fused_weight_gradient_mlp_cuda", "flash_attn")


def install(journal: Journal, packages: tuple[str, ...] = _PACKAGES) -> None:
    """Make each one that is installed look absent."""
    modules: dict[str, Any] = sys.modules
    for name in filter(find_spec, packages):
        if name in modules:
            warn_once(
                f"{name} was imported before mcompat, so it cannot be hidden and Megatron may call its GPU kernels"
            )
        else:
            modules[name] = None  # importing it now raises ModuleNotFoundError
            journal.on_undo(functools.partial(modules.pop, name, None))
