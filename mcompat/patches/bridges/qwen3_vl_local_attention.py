"""From 0.6, megatron-bridge's Qwen3-VL puts an attention of its own in the place of Megatron's local one.

Under context parallelism that sees only its rank's tokens of an unpacked batch. There, Megatron's now runs again.

It can go when the bridge calls `core_attention` in every case.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, mentions, wrap
from mcompat.patches._shadow import attribute
from mcompat.patches.bridges._targets import MODELS, megatron_bridge


def attend_across_ranks(original: Function) -> Function:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.config.context_parallel_size == 1:
            return original(self, *args, **kwargs)

        def attend(query: Any, key: Any, value: Any, scale: float) -> Any:
            return self.core_attention(query, key, value, None, attn_mask_type=self.attn_mask_type)

        with attribute(self, "_local_causal_attention", attend):
            return original(self, *args, **kwargs)

    return forward


PATCH = Patch(
    id="megatron-bridge-qwen3-vl-local-attention",
    symptom="Wrong logits for Qwen3-VL under context parallelism without TransformerEngine",
    when=megatron_bridge(">=0.6"),
    actions=[
        wrap(
            f"{MODELS}.qwen_vl.modelling_qwen3_vl.attention:Qwen3VLSelfAttention.forward",
            attend_across_ranks,
            confirm=mentions("_local_causal_attention"),
        )
    ],
)
