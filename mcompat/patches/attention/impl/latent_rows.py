"""Stand in for a latent attention layer's rotary module, with a table that has a row for each packed token."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from mcompat.patches._shadow import attribute
from mcompat.patches.rotary.impl.packed_rows import place_in, starts_and_positions


class _TokenTable:
    def __init__(self, rotary: Any, params: Any, group: Any) -> None:
        self._rotary, self._params, self._group = rotary, params, group

    def get_rotary_seq_len(self, context: Any, block: Any, hidden_states: Any, config: Any, params: Any) -> int:
        """This rank's tokens."""
        return len(hidden_states) * int(config.tensor_model_parallel_size if config.sequence_parallel else 1)

    def __call__(self, tokens: int, packed_seq: bool = False) -> Any:
        params = self._params
        bounds = params.cu_seqlens_q if params.cu_seqlens_q_padded is None else params.cu_seqlens_q_padded
        longest = int(max(params.max_seqlen_q, params.max_seqlen_kv))
        # Only padding can lie past the longest sequence.
        positions = starts_and_positions(bounds, tokens, *place_in(self._group))[1].clamp(max=longest - 1)
        table = self._rotary(longest, packed_seq=True)
        return (table[0][positions], *table[1:]) if isinstance(table, tuple) else table[positions]

    def get_cached_cos_sin(self, tokens: int, dtype: Any) -> tuple[Any, Any]:
        """What the fused kernel takes."""
        angles, scale = self(tokens)
        return (angles.cos() * scale).to(dtype), (angles.sin() * scale).to(dtype)


def rows_for_tokens(layer: Any, params: Any) -> AbstractContextManager[None]:
    group = getattr(getattr(layer, "model_comm_pgs", None), "cp", None)
    return attribute(layer, "rotary_pos_emb", _TokenTable(layer.rotary_pos_emb, params, group))
