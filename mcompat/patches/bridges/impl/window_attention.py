"""Megatron's own attention with a sliding window, on every release."""

from __future__ import annotations

from typing import Any

import torch
from megatron.core.transformer.dot_product_attention import DotProductAttention

from mcompat.patches._shadow import attribute
from mcompat.patches.attention.impl.windows import is_layer_window_attention


class WindowAttention(DotProductAttention):
    """Sequences that do not reach the window take the same path as without one.

    Megatron's own window is missing before 0.15, replaces the caller's mask, and is lost in the fused softmax.
    """

    def __init__(self, config: Any, layer_number: int, *args: Any, **kwargs: Any) -> None:
        window, skip = config.window_size, getattr(config, "window_attn_skip_freq", None)
        with attribute(config, "window_size", None):
            super().__init__(config, layer_number, *args, **kwargs)
        has_window = is_layer_window_attention(window, skip, layer_number) and window[0] >= 0
        self.mcompat_window = tuple(window) if has_window else None

    def forward(self, query: Any, key: Any, value: Any, attention_mask: Any, *args: Any, **kwargs: Any) -> Any:
        window = self.mcompat_window
        # The attention for packed batches and for context parallelism reads the window itself.
        is_plain = kwargs.get("packed_seq_params") is None and self.config.context_parallel_size == 1
        if window is None or not is_plain or len(key) <= window[0] + 1:
            return super().forward(query, key, value, attention_mask, *args, **kwargs)
        behind = len(key) - len(query)
        seen = torch.ones(len(query), len(key), dtype=torch.bool, device=query.device)
        hidden = ~seen.tril(behind + window[1]).triu(behind - window[0])[None, None]
        mask = hidden if attention_mask is None else hidden | attention_mask
        with attribute(self.scale_mask_softmax, "scaled_masked_softmax_fusion", False):
            return super().forward(query, key, value, mask, *args, **kwargs)
