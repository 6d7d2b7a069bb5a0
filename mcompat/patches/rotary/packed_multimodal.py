"""Multimodal rope gives each token of a packed batch its own position, under TransformerEngine's attention too.

A multimodal table has a row for each token of the batch. Megatron takes it for a table of positions, and rotates every
sequence by the rows of the first: up to 0.14 always, up to 0.20 with `apply_rope_fusion`, and from 0.20 where
`max_seqlen_q` is overstated as the batch's length. The patch gathers each token's row and rotates by that, with the
fused kernel if it was asked for.

A framework's own `_apply_rotary_pos_emb_thd` is left to do its work. If it passes the call on to Megatron's, that
rotates each sequence by its own rows, and a table that was cut for one context-parallel rank is an error.

It can go when Megatron no longer tells the two kinds of table apart by their lengths.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, wrap
from mcompat.errors import UsageError
from mcompat.patches.attention._shared import ROPE_UTILS, Argument, is_megatrons, segments_rotate_as_megatron
from mcompat.versions import matches

_ID = "packed-multimodal-rope"
_FAULT = "every sequence of a packed batch would get the multimodal positions of the first"


def _release_check() -> Callable[[Any, int | None, bool], bool]:
    plain_knows, fused_knows = matches(">=0.15"), matches(">=0.21")

    def release_is_right(table: Any, longest: int | None, fused: bool) -> bool:
        if longest is not None and longest >= len(table):
            return False
        return fused_knows and longest is not None if fused else plain_knows

    return release_is_right


def rotate_by_own_rows(original: Function) -> Function:
    group, release_is_right = Argument(original, "cp_group"), _release_check()

    def apply_rotary_pos_emb(t: Any, freqs: Any, config: Any, cu_seqlens: Any = None, *args: Any, **kwargs: Any) -> Any:
        if cu_seqlens is None or getattr(config, "mrope_section", None) is None:
            return original(t, freqs, config, cu_seqlens, *args, **kwargs)
        if not config.apply_rope_fusion and not segments_rotate_as_megatron():
            from mcompat.patches.rotary.impl.tables import multimodal_table

            with multimodal_table():
                return original(t, freqs, config, cu_seqlens, *args, **kwargs)
        if len(cu_seqlens) <= 2 or release_is_right(freqs, kwargs.get("max_seqlen"), config.apply_rope_fusion):
            return original(t, freqs, config, cu_seqlens, *args, **kwargs)
        from mcompat.patches.rotary.impl.packed_rows import place_in, starts_and_positions

        rank, ranks = place_in(group.get((t, freqs, config, cu_seqlens, *args), kwargs))
        if len(freqs) != len(t) * ranks:
            return original(t, freqs, config, cu_seqlens, *args, **kwargs)
        corrected(_ID, _FAULT)
        if ranks > 1:
            starts, positions = starts_and_positions(cu_seqlens, len(t), rank, ranks)
            freqs = freqs[starts + positions]
        return original(t.unsqueeze(1), freqs, config, None, *args, **kwargs).squeeze(1)

    return apply_rotary_pos_emb


def rotate_each_sequence(original: Function) -> Function:
    """For the calls that a framework's own function passes on. Megatron's is not told what kind of table it gets."""
    group, release_is_right = Argument(original, "cp_group"), _release_check()

    def rotate(t: Any, cu_seqlens: Any, freqs: Any, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.rotary.impl.tables import scope

        if not scope.multimodal_table:
            return original(t, cu_seqlens, freqs, *args, **kwargs)
        from mcompat.patches.rotary.impl.packed_rows import each_sequence, place_in

        ranks = place_in(group.get((t, cu_seqlens, freqs, *args), kwargs))[1]
        if ranks > 1 and len(freqs) == len(t):
            raise UsageError(
                f"a replacement of _apply_rotary_pos_emb_thd passed one context-parallel rank's {len(freqs)} rows of a"
                f" multimodal table on to Megatron's, which needs all {len(t) * ranks}"
            )
        right = len(cu_seqlens) <= 2 or release_is_right(freqs, kwargs.get("max_seqlen"), False)
        if right or len(freqs) != len(t) * ranks:
            return original(t, cu_seqlens, freqs, *args, **kwargs)
        corrected(_ID, _FAULT)
        return each_sequence(lambda *own: original(*own, *args, **kwargs), t, cu_seqlens, freqs, ranks)

    return rotate


PATCH = Patch(
    id=_ID,
    symptom="With multimodal rope, a packed batch's logits differ from those of its sequences run one by one",
    when={"megatron-core": ">=0.12"},
    kind="correction",
    actions=[
        wrap(f"{ROPE_UTILS}:apply_rotary_pos_emb", rotate_by_own_rows, needed=mentions("_apply_rotary_pos_emb_thd")),
        wrap(f"{ROPE_UTILS}:_apply_rotary_pos_emb_thd", rotate_each_sequence, needed=is_megatrons),
    ],
)
