"""The functions of `fp8_utils`, for a model without FP8."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

import torch

from mcompat.engine import refuse


def correct_amax_history_if_needed(model: Iterable[torch.nn.Module]) -> None:
    """Only FP8 parameters on TransformerEngine 1.x have a history that needs correcting."""
    from megatron.core.utils import is_float8tensor, is_te_min_version

    has_fp8 = any(is_float8tensor(parameter) for chunk in model for parameter in chunk.parameters())
    if has_fp8 and not is_te_min_version("2.0"):
        refuse("correct_amax_history_if_needed() for FP8 parameters on TransformerEngine 1.x", since="0.12")


def get_fp8_context(config: Any, layer_no: int = -1, is_init: bool = False) -> Any:
    """An empty context, which is what every release returns when FP8 is off."""
    if config.fp8:
        refuse(f"get_fp8_context() with fp8={config.fp8!r}", since="0.12")
    return contextlib.nullcontext()
