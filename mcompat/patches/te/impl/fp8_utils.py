"""The functions of `fp8_utils`, for 0.11, whose only FP8 recipe is delayed scaling."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

import torch

from mcompat.engine import refuse
from mcompat.versions import installed


def correct_amax_history_if_needed(model: Iterable[torch.nn.Module]) -> None:
    """Only FP8 parameters on TransformerEngine 1.x have a history that needs correcting."""
    from megatron.core.utils import is_float8tensor, is_te_min_version

    has_fp8 = any(is_float8tensor(parameter) for chunk in model for parameter in chunk.parameters())
    if has_fp8 and not is_te_min_version("2.0"):
        refuse("correct_amax_history_if_needed() for FP8 parameters on TransformerEngine 1.x", since="0.12")


def get_fp8_context(config: Any, layer_no: int = -1, is_init: bool = False) -> Any:
    """What 0.11's own block runs its layers in. That release has no FP8 parameters, so building needs no context."""
    if not config.fp8 or is_init:
        return contextlib.nullcontext()
    if not installed("transformer-engine"):
        refuse(f"get_fp8_context() with fp8={config.fp8!r}", why="it needs TransformerEngine")
    from megatron.core import parallel_state
    from megatron.core.extensions.transformer_engine import TEDelayedScaling
    from transformer_engine.common.recipe import Format
    from transformer_engine.pytorch import fp8_autocast

    recipe = TEDelayedScaling(config, Format[config.fp8.upper()], (False, False, not config.fp8_wgrad))
    shared = parallel_state.model_parallel_is_initialized()
    group = parallel_state.get_amax_reduction_group(True, config.tp_only_amax_red) if shared else None
    return fp8_autocast(enabled=True, fp8_recipe=recipe, fp8_group=group)
