"""What `moe_permute_fusion` calls. A token's copies are summed in fp32 and in a fixed order, without atomic adds.

The map between the two orders is [tokens, experts]: the row that holds the token's copy for that expert, or -1.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.functional import pad

from mcompat.patches.attention.impl.triton_support import has_triton


def _spread(tokens: Any, places: Any, rows: int) -> Any:
    if has_triton(tokens.device):
        from mcompat.patches.backend.impl.permutation_kernels import spread

        return spread(tokens, places, rows)
    return pad(tokens, (0, 0, 0, 1))[_sources(places, rows) // places.shape[1]]


def _collect(copies: Any, places: Any) -> Any:
    if has_triton(copies.device):
        from mcompat.patches.backend.impl.permutation_kernels import collect

        return collect(copies, places)
    wide = copies.to(torch.promote_types(copies.dtype, torch.float32))
    total = wide.new_zeros(len(places) + 1, copies.shape[1])
    return total.index_add_(0, _sources(places, len(copies)) // places.shape[1], wide)[:-1].to(copies.dtype, copy=True)


def _sources(places: Any, rows: int) -> Any:
    """For each row, its index in the flattened map. A row that no token fills points past its end."""
    cells = torch.arange(places.numel(), device=places.device)
    return cells.new_full((rows + 1,), len(cells)).index_put_((places.flatten(),), cells)[:rows]  # -1 is the spare


class _Move(torch.autograd.Function):
    """Spreading and collecting are each other's gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Any, places: Any, rows: int | None) -> Any:
        ctx.save_for_backward(places)
        ctx.rows = len(tensor) if rows is None else None
        return _collect(tensor, places) if rows is None else _spread(tensor, places, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, None, None]:
        return _Move.apply(gradient, *ctx.saved_tensors, ctx.rows), None, None


def moe_permute(inp: Any, routing_map: Any, num_out_tokens: Any = -1) -> tuple[Any, Any]:
    chosen = routing_map.bool()
    rows = int(chosen.sum() if num_out_tokens is None or num_out_tokens < 0 else num_out_tokens)
    order = chosen.t().flatten().cumsum(0).view(chosen.shape[::-1]).t()
    places = torch.where(chosen & (order <= rows), order - 1, -1).contiguous()
    return _Move.apply(inp, places, rows), places


def _in_row_order(probs: Any, places: Any, rows: int) -> Any:
    return pad(probs.flatten(), (0, 1)).index_select(0, _sources(places, rows))


def moe_permute_with_probs(inp: Any, probs: Any, routing_map: Any, num_out_tokens: Any = -1) -> tuple[Any, Any, Any]:
    copies, places = moe_permute(inp, routing_map, num_out_tokens)
    return copies, _in_row_order(probs, places, len(copies)), places


def moe_unpermute(inp: Any, row_id_map: Any, merging_probs: Any = None, restore_shape: Any = None) -> Any:
    if merging_probs is None:
        return _Move.apply(inp, row_id_map, None)
    weighted = inp * _in_row_order(merging_probs, row_id_map, len(inp))[:, None]
    return _Move.apply(weighted, row_id_map, None).to(inp.dtype)


def moe_sort_chunks_by_index_with_probs(inp: Any, probs: Any, split_sizes: Any, sorted_index: Any) -> tuple[Any, Any]:
    sizes, order = split_sizes.to(inp.device).long(), sorted_index.to(inp.device).long()
    starts = torch.empty_like(sizes).index_put_((order,), sizes[order].cumsum(0) - sizes[order])
    shifts = (starts - (sizes.cumsum(0) - sizes)).repeat_interleave(sizes, output_size=len(inp))
    places = (torch.arange(len(inp), device=inp.device) + shifts)[:, None]
    return _Move.apply(inp, places, len(inp)), None if probs is None else _in_row_order(probs, places, len(inp))


def moe_sort_chunks_by_index(inp: Any, split_sizes: Any, sorted_index: Any) -> Any:
    return moe_sort_chunks_by_index_with_probs(inp, None, split_sizes, sorted_index)[0]
