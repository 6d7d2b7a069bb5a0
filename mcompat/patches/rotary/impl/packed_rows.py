"""Find each token of a packed batch in a rotary table."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def place_in(group: Any) -> tuple[int, int]:
    """This rank and the number of ranks, in `group` or else in the global context-parallel group."""
    from megatron.core import parallel_state

    if group is not None:
        return group.rank(), group.size()
    return parallel_state.get_context_parallel_rank(), max(parallel_state.get_context_parallel_world_size(), 1)


def starts_and_positions(cu_seqlens: Any, tokens: int, rank: int, ranks: int) -> tuple[Any, Any]:
    """For each of this rank's tokens: where its sequence starts in the whole batch, and its position in it."""
    # Nothing here waits for the device.
    bounds = cu_seqlens.long()
    own_bounds = bounds // ranks
    index = torch.arange(tokens, device=bounds.device)
    sequence = torch.bucketize(index, own_bounds[1:-1].contiguous(), right=True)
    offset = index - own_bounds[sequence]
    if ranks == 1:
        return bounds[sequence], offset
    # A rank holds two chunks of each sequence, one from each end.
    chunk = own_bounds.diff()[sequence] // 2
    skipped_chunks = torch.where(offset < chunk, rank, 2 * ranks - 2 - rank)
    return bounds[sequence], offset + skipped_chunks * chunk


def each_sequence(rotate: Callable[[Any, Any, Any], Any], t: Any, cu_seqlens: Any, table: Any, ranks: int) -> Any:
    """Give `rotate` each sequence as a batch of its own, with its rows of the whole batch's table."""
    lengths = cu_seqlens.diff().tolist()
    lengths[-1] += len(table) - sum(lengths)  # padding after the last sequence
    pieces = zip(t.split([length // ranks for length in lengths]), table.split(lengths), strict=True)
    return torch.cat([rotate(own, cu_seqlens.new_tensor([0, len(rows)]), rows) for own, rows in pieces if len(rows)])
