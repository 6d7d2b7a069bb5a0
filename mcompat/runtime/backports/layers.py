"""Activations and other arithmetic that frameworks' own layers take from later releases."""

from __future__ import annotations

from typing import Any

import torch

from mcompat.errors import UsageError


def squared_relu(x: torch.Tensor) -> torch.Tensor:
    return x.relu().square()


def quick_gelu(x: torch.Tensor) -> torch.Tensor:
    return (x * 1.702).sigmoid() * x


def fast_gelu(x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.gelu(x, approximate="tanh")


def is_layer_window_attention(window_size: Any, window_attn_skip_freq: Any, layer_number: int) -> bool:
    """Layers count from 1. A number n gives every nth layer full attention; a list has a flag for each layer."""
    skip = window_attn_skip_freq
    if not window_size or skip is None:
        return bool(window_size)
    if not isinstance(skip, (int, list)):
        raise UsageError(f"window_attn_skip_freq must be a number, a list or None, not {skip!r}")
    return bool(layer_number % skip if isinstance(skip, int) else skip[layer_number - 1])


def get_tokens_per_expert_and_token_count(
    routing_map: torch.Tensor, reduce_group: Any, topk: int | None = None, with_padding_mask: bool = False
) -> tuple[torch.Tensor, Any, Any]:
    """Each expert's tokens over the whole group, and the number of tokens here and in the group."""
    counts = routing_map.sum(0)
    torch.distributed.all_reduce(counts, group=reduce_group)
    if not with_padding_mask:
        return counts, len(routing_map), len(routing_map) * reduce_group.size()
    if not topk:
        raise UsageError("with_padding_mask needs topk: padding is routed nowhere, and each real token topk times")
    return counts, routing_map.sum() / topk, counts.sum() / topk
