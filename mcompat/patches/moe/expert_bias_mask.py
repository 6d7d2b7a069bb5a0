"""On 0.16 to 0.19 the router applies a padding mask along the wrong axis when it counts tokens for the expert bias.

That raises, or, with as many tokens as experts, masks experts in place of tokens. The mask is applied to the tokens,
as on 0.20.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, not_, wrap


def mask_tokens(original: Function) -> Function:
    def _apply_expert_bias(self: Any, routing_map: Any, padding_mask: Any = None) -> Any:
        # The mask stops here, so another patcher's fix of the same line has nothing to apply twice.
        if padding_mask is not None and self.enable_expert_bias:
            if padding_mask.numel() == routing_map.shape[-1] and padding_mask.any():  # other sizes raise
                corrected(PATCH.id, "the padding mask would hide experts from the expert bias, in place of tokens")
            routing_map = routing_map & ~padding_mask.reshape(-1, 1)
        return original(self, routing_map, padding_mask=None)

    return _apply_expert_bias


PATCH = Patch(
    id="expert-bias-padding-mask",
    symptom="RuntimeError: The size of tensor a (4) must match the size of tensor b (16), in _apply_expert_bias",
    when={"megatron-core": ">=0.16,<0.20"},
    kind="correction",
    actions=[
        wrap(
            "megatron.core.transformer.moe.router:TopKRouter._apply_expert_bias",
            mask_tokens,
            needed=not_(mentions("unsqueeze")),
        )
    ],
)
