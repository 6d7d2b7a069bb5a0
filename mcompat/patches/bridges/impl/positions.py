"""Where the tokens that a rank holds stand in their sequences."""

from __future__ import annotations

from typing import Any

import torch


def of_tokens(tokens: torch.Tensor, packing: Any, cp_group: Any) -> torch.Tensor:
    """Under context parallelism a rank holds two chunks of each sequence: one from the front, and its mirror."""
    ranks, rank = (1, 0) if cp_group is None else (cp_group.size(), cp_group.rank())
    index = torch.arange(len(tokens), device=tokens.device)
    if packing is None:
        bounds = index.new_tensor([0, len(tokens)])
    else:
        padded = packing.cu_seqlens_q_padded
        bounds = (packing.cu_seqlens_q if padded is None else padded).to(index) // ranks
    sequence = torch.searchsorted(bounds[1:-1].contiguous(), index, right=True)
    offset, half = index - bounds[sequence], bounds.diff()[sequence] // 2
    return offset + half * torch.where(offset < half, rank, 2 * ranks - 2 - rank)
