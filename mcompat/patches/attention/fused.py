"""Unpacked batches use the same fused attention as packed ones. Opt-in, because it rounds differently.

Megatron's local attention keeps a score for every pair of tokens, so its memory grows with the square of the length.
With this patch a causal mask, or none, goes to the fused kernel, and any other mask to torch's scaled dot-product
attention. Dropout draws different numbers.

These calls stay with Megatron's own code: a window, a softmax variant, logit capping, and queries and keys of
different lengths, as in cached decoding. CUDA graph capture is refused.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, mentions, wrap
from mcompat.patches.attention._shared import CORE_ATTENTION


def fuse(original: Function) -> Function:
    def forward(
        self: Any,
        query: Any,
        key: Any,
        value: Any,
        attention_mask: Any,
        attn_mask_type: Any = None,
        attention_bias: Any = None,
        packed_seq_params: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        from mcompat.patches.attention.impl.attention import missing_feature, unpacked

        inputs = (self, query, key, value, attention_mask)
        if packed_seq_params is not None or query.shape[0] != key.shape[0] or missing_feature(self, attention_bias):
            return original(*inputs, attn_mask_type, attention_bias, packed_seq_params, *args, **kwargs)
        return unpacked(*inputs, attention_bias, *args, **kwargs)

    return forward


PATCH = Patch(
    id="fused-attention",
    symptom="torch.OutOfMemoryError in DotProductAttention.forward on long sequences",
    when={"megatron-core": ">=0.11"},
    opt_in=True,
    actions=[wrap(f"{CORE_ATTENTION}.forward", fuse, confirm=mentions("scale_mask_softmax"))],
)
