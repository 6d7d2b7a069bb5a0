"""Which layers attend through a sliding window."""

from __future__ import annotations

from typing import Any

from mcompat.errors import UsageError


def is_layer_window_attention(window_size: Any, window_attn_skip_freq: Any, layer_number: int) -> bool:
    """Layers count from 1. A number n gives every nth layer full attention; a list has a flag for each layer."""
    skip = window_attn_skip_freq
    if not window_size or skip is None:
        return bool(window_size)
    if not isinstance(skip, (int, list)):
        raise UsageError(f"window_attn_skip_freq must be a number, a list or None, not {skip!r}")
    return bool(layer_number % skip if isinstance(skip, int) else skip[layer_number - 1])
