"""`GPTModel.forward` takes `loss_mask` from 0.12.

Only multi-token prediction reads the mask, and 0.11 has none, so there the keyword is accepted and cannot matter.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, lacks_parameter, wrap

FORWARD = "megatron.core.models.gpt.gpt_model:GPTModel.forward"


def accept_loss_mask(original: Function) -> Function:
    def forward(self: Any, *args: Any, loss_mask: Any = None, **kwargs: Any) -> Any:
        return original(self, *args, **kwargs)

    return forward


PATCH = Patch(
    id="forward-loss-mask",
    symptom="TypeError: GPTModel.forward() got an unexpected keyword argument 'loss_mask'",
    when={"megatron-core": ">=0.11,<0.12"},
    actions=[wrap(FORWARD, accept_loss_mask, needed=lacks_parameter("loss_mask"))],
    covers=[f"{FORWARD}(loss_mask)"],
)
