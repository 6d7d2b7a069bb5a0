"""Causal attention over the dynamic engine's paged cache, on torch's scaled dot-product attention."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch

from mcompat.engine import refuse


def _window(layer: Any) -> int | None:
    """How many earlier tokens a query sees, if that is limited."""
    config = layer.config
    if config.window_size is None or config.window_size[0] < 0:
        return None
    if getattr(config, "window_attn_skip_freq", None) is not None:
        from megatron.core.transformer.utils import is_layer_window_attention

        place = getattr(layer, "mcompat_place", layer.layer_number)  # see `window-by-layer`
        if not is_layer_window_attention(config.window_size, config.window_attn_skip_freq, place):
            return None
    return int(config.window_size[0])


def _refuse_missing_features(config: Any) -> None:
    plain = {"softmax_type": "vanilla", "attn_logit_softcapping": None, "multi_latent_attention": False}
    for name, value in plain.items():
        if getattr(config, name, value) != value:
            refuse(f"{name}={getattr(config, name)!r} in the dynamic engine", why="it needs flash-attn")


def attend(layer: Any, query: Any, keys: Any, values: Any, bounds: Any, lengths: Any, block_table: Any) -> Any:
    """`query` is [tokens, 1, heads, channels], and the caches are [blocks, tokens in a block, heads, channels]."""
    _refuse_missing_features(layer.config)
    window, block_size = _window(layer), keys.shape[1]
    output = query.new_zeros(*query.shape[:-1], values.shape[-1])
    starts = range(len(query) + 1) if bounds is None else bounds.tolist()  # None stands for one token a request
    # The tables are padded, each to a length of its own.
    for (start, end), length, blocks in zip(pairwise(starts), lengths.tolist(), block_table, strict=False):
        if end <= start or length == 0:
            continue
        used = blocks[: -(-length // block_size)].long()
        key, value = (cache[used].flatten(0, 1)[:length].transpose(0, 1) for cache in (keys, values))
        positions = torch.arange(length, device=query.device)
        distance = positions[start - end :, None] - positions
        visible = distance >= 0 if window is None else (distance >= 0) & (distance <= window)
        mixed = torch.nn.functional.scaled_dot_product_attention(
            query[start:end, 0].transpose(0, 1), key, value, visible, scale=layer.config.softmax_scale, enable_gqa=True
        )
        output[start:end, 0] = mixed.transpose(0, 1)
    return output
