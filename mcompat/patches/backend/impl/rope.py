"""What `apply_rope_fusion` calls: Megatron's own rotation, in fp32 and rounded once."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch

from mcompat.patches.rotary.impl.packed_rows import starts_and_positions


def apply_rotary_pos_emb(
    t: Any,
    freqs: Any,
    tensor_format: str = "sbhd",
    *,
    interleaved: bool = False,
    fused: bool = False,
    cu_seqlens: Any = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> Any:
    from megatron.core.models.common.embeddings.rope_utils import _rotate_half

    if tensor_format == "thd":
        angles = freqs[starts_and_positions(cu_seqlens, len(t), cp_rank, cp_size)[1], 0]
    else:
        length = t.shape[tensor_format.index("s")]
        bounds = torch.tensor([0, length * cp_size], device=t.device) if cp_size > 1 else None
        angles = freqs[:length] if bounds is None else freqs[starts_and_positions(bounds, length, cp_rank, cp_size)[1]]
        angles = angles.transpose(0, 1) if tensor_format == "bshd" else angles
    turned, rest = t.split([angles.shape[-1], t.shape[-1] - angles.shape[-1]], -1)
    angles = angles.to(torch.promote_types(t.dtype, torch.float32))
    swapped = _rotate_half(turned[None], interleaved)[0] if t.dim() == 3 else _rotate_half(turned, interleaved)
    turned = (turned * angles.cos() + swapped * angles.sin()).to(t.dtype)
    return torch.cat([turned, rest], -1) if rest.shape[-1] else turned


def _as_in_0_11(t: Any, freqs: Any, layout: str, cu_seqlens: Any = None, cp_size: int = 1, cp_rank: int = 0) -> Any:
    return apply_rotary_pos_emb(t, freqs, layout, cu_seqlens=cu_seqlens, cp_size=cp_size, cp_rank=cp_rank)


FusedRoPEFunc = SimpleNamespace(apply=_as_in_0_11)
