"""A schedule runs on a mixture of experts that has gone backward outside one.

From 0.12 that leaves the balancing loss's scale without an axis, and the schedule then copies one with an axis into it.
The patch gives it the new shape first.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, mentions, wrap
from mcompat.patches._declare import on

_UTILS = "megatron.core.transformer.moe.moe_utils"


def take_any_shape(original: Function) -> Function:
    def set_loss_scale(scale: Any) -> Any:
        from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler

        held = MoEAuxLossAutoScaler.main_loss_backward_scale
        if held is not None and held.dim() < scale.dim():
            MoEAuxLossAutoScaler.main_loss_backward_scale = held.view(scale.shape)
        return original(scale)

    return set_loss_scale


PATCH = Patch(
    id="moe-loss-scale-shape",
    symptom="RuntimeError: output with shape [] doesn't match the broadcast shape [1]",
    when=on(">=0.12"),
    actions=[wrap(f"{_UTILS}:MoEAuxLossAutoScaler.set_loss_scale", take_any_shape, needed=mentions("copy_"))],
)
