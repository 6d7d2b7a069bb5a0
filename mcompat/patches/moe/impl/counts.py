"""Count the tokens that each expert gets."""

from __future__ import annotations

from typing import Any

import torch

from mcompat.errors import UsageError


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
