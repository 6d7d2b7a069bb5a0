"""TransformerEngine's fused rope, under the two signatures that 0.11 and 0.12 call."""

from __future__ import annotations

from typing import Any


def _rotate(t: Any, freqs: Any, **options: Any) -> Any:
    from transformer_engine.pytorch.attention.rope import apply_rotary_pos_emb

    return apply_rotary_pos_emb(t, freqs, fused=True, **options)


def fused_apply_rotary_pos_emb(
    t: Any, freqs: Any, transpose_output_memory: bool = False, interleaved: bool = False
) -> Any:
    """`transpose_output_memory` asks apex for another order in memory, and changes no value."""
    return _rotate(t, freqs, tensor_format="sbhd", interleaved=interleaved)


def fused_apply_rotary_pos_emb_thd(t: Any, cu_seqlens: Any, freqs: Any, cp_size: int = 1, cp_rank: int = 0) -> Any:
    return _rotate(t, freqs, tensor_format="thd", cu_seqlens=cu_seqlens, cp_size=cp_size, cp_rank=cp_rank)
