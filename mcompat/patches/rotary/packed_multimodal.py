"""Multimodal rope gives each token of a packed batch its own position, under TransformerEngine's attention too.

A multimodal table has a row for each token of the batch. Megatron takes it for a table of positions, and rotates every
sequence by the rows of the first: up to 0.14 always, up to 0.20 with `apply_rope_fusion`, and from 0.20 where
`max_seqlen_q` is overstated as the batch's length. The patch gathers each token's row and rotates by that, with the
fused kernel if it was asked for. A framework's own `_apply_rotary_pos_emb_thd` is left to do its work.

It can go when Megatron no longer tells the two kinds of table apart by their lengths.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, wrap
from mcompat.patches.attention._shared import ROPE_UTILS, Argument, segments_rotate_as_megatron
from mcompat.versions import matches

_ID = "packed-multimodal-rope"


def rotate_by_own_rows(original: Function) -> Function:
    group = Argument(original, "cp_group")
    plain_knows, fused_knows = matches(">=0.15"), matches(">=0.21")

    def release_is_right(table: Any, config: Any, longest: int | None) -> bool:
        if not config.apply_rope_fusion and not segments_rotate_as_megatron():
            return True
        if longest is not None and longest >= len(table):
            return False
        return fused_knows and longest is not None if config.apply_rope_fusion else plain_knows

    def apply_rotary_pos_emb(t: Any, freqs: Any, config: Any, cu_seqlens: Any = None, *args: Any, **kwargs: Any) -> Any:
        several = cu_seqlens is not None and getattr(config, "mrope_section", None) is not None and len(cu_seqlens) > 2
        if not several or release_is_right(freqs, config, kwargs.get("max_seqlen")):
            return original(t, freqs, config, cu_seqlens, *args, **kwargs)
        from mcompat.patches.rotary.impl.packed_rows import place_in, starts_and_positions

        rank, ranks = place_in(group.get((t, freqs, config, cu_seqlens, *args), kwargs))
        if len(freqs) != len(t) * ranks:
            return original(t, freqs, config, cu_seqlens, *args, **kwargs)
        corrected(_ID, "every sequence of a packed batch would get the multimodal positions of the first")
        if ranks > 1:
            starts, positions = starts_and_positions(cu_seqlens, len(t), rank, ranks)
            freqs = freqs[starts + positions]
        return original(t.unsqueeze(1), freqs, config, None, *args, **kwargs).squeeze(1)

    return apply_rotary_pos_emb


PATCH = Patch(
    id=_ID,
    symptom="With multimodal rope, a packed batch's logits differ from those of its sequences run one by one",
    when={"megatron-core": ">=0.12"},
    kind="correction",
    actions=[
        wrap(f"{ROPE_UTILS}:apply_rotary_pos_emb", rotate_by_own_rows, needed=mentions("_apply_rotary_pos_emb_thd"))
    ],
)
