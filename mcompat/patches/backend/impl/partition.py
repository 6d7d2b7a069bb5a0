"""What Megatron takes from TransformerEngine's compiled extension to share out a packed batch."""

from __future__ import annotations

from typing import Any

from mcompat.patches.attention.impl.context_parallel import check_divisible
from mcompat.patches.rotary.impl.packed_rows import starts_and_positions


def thd_get_partitioned_indices(cu_seqlens: Any, total_tokens: int, world_size: int, rank: int) -> Any:
    """The index in the whole batch of each token of one context-parallel rank."""
    check_divisible(int(total_tokens), world_size, "the batch")
    for index, size in enumerate(cu_seqlens.diff().tolist()):
        check_divisible(size, world_size, f"sequence {index}")
    starts, positions = starts_and_positions(cu_seqlens, int(total_tokens) // world_size, rank, world_size)
    return (starts + positions).int()
