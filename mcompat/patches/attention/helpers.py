"""Helpers of attention layers that frameworks import from later releases."""

from mcompat.engine import Patch
from mcompat.patches._declare import backport, on

PATCHES = [
    Patch(
        id="window-attention-helper",
        symptom="ImportError: cannot import name 'is_layer_window_attention' from 'megatron.core.transformer.utils'",
        doc="""`transformer.utils.is_layer_window_attention` exists from 0.15. It is added in full.""",
        when=on(">=0.11,<0.15"),
        actions=backport("transformer.utils", "is_layer_window_attention", "attention.windows"),
    ),
]
