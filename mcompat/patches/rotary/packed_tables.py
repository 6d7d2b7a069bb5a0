"""Under context parallelism, `GPTModel` gives a packed batch the whole multimodal or YaRN table.

It does not tell the multimodal class up to 0.20, nor YaRN's on 0.15, that the batch is packed. They cut their table to
one rank's share as if the batch were one sequence. Attention then fails on the shapes or, with `apply_rope_fusion`,
reads the wrong rows. A framework's own attention layer keeps the table that it got before.

With Megatron's own rope, multimodal `position_ids` must cover the whole batch on every rank. One rank's share is an
error on every release, because Megatron would take its rows for positions.

It can go when 0.21 is the oldest release and checks that itself.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, has_parameter, mentions, wrap
from mcompat.errors import UsageError
from mcompat.patches.attention._shared import (
    Argument,
    attention_calls_megatrons_rope,
    is_megatrons,
    packs_locally,
    segments_rotate_as_megatron,
)
from mcompat.versions import matches

_ID = "packed-rotary-tables"
_GPT = "megatron.core.models.gpt.gpt_model:GPTModel"
_CALLS_ROPE = mentions("apply_rotary_pos_emb")


def _rotates_as_megatron(layer: Any, multimodal: bool) -> bool:
    """Whether the layer's rope is Megatron's own, or ours. Both need the whole table."""
    if not hasattr(layer, "core_attention") or not attention_calls_megatrons_rope():
        return False
    # Only a multimodal table can be one rank's share for a framework's own function, which fusion does not call.
    if multimodal and not layer.config.apply_rope_fusion and not segments_rotate_as_megatron():
        return False
    forward = type(layer).forward
    return is_megatrons(forward) or (packs_locally(layer) and _CALLS_ROPE(forward))


def _check_positions(position_ids: Any, params: Any) -> None:
    padded = params.cu_seqlens_q_padded
    total = int((params.cu_seqlens_q if padded is None else padded)[-1])
    if position_ids.shape[-1] < total:
        raise UsageError(
            f"multimodal rope needs position_ids for all {total} tokens of a packed batch, on every"
            f" context-parallel rank, but it got {position_ids.shape[-1]}"
        )


def announce_packing(original: Function) -> Function:
    packing, positions = Argument(original, "packed_seq_params"), Argument(original, "position_ids")
    cuts = matches("<0.21")

    def preprocess(*args: Any, **kwargs: Any) -> Any:
        model, params = args[0], packing.get(args, kwargs)
        if params is None or model.position_embedding_type not in ("mrope", "yarn"):
            return original(*args, **kwargs)
        from mcompat.patches.rotary.impl.packed_rows import place_in
        from mcompat.patches.rotary.impl.tables import is_packed, packed_batch

        layers = [getattr(layer, "self_attention", None) for layer in model.decoder.layers]
        shared = is_packed(params) and place_in(getattr(params, "cp_group", None))[1] > 1
        if not shared or model.config.multi_latent_attention:
            return original(*args, **kwargs)
        multimodal, locally = model.position_embedding_type == "mrope", any(map(packs_locally, layers))
        as_megatron = any(_rotates_as_megatron(layer, multimodal) for layer in layers)
        if not as_megatron and not locally:
            return original(*args, **kwargs)
        if as_megatron and multimodal:
            _check_positions(positions.get(args, kwargs), params)
        if cuts and not locally:
            corrected(_ID, "a packed batch would get a rotary table that was cut as for one sequence")
        with packed_batch():
            return original(*args, **kwargs)

    return preprocess


_TAKES_PACKING = has_parameter("packed_seq_params")

PATCH = Patch(
    id=_ID,
    symptom="RuntimeError: The size of tensor a must match the size of tensor b, in _apply_rotary_pos_emb_bshd",
    when={"megatron-core": ">=0.12"},
    kind="correction",
    actions=[
        wrap(f"{_GPT}.forward", announce_packing, needed=_TAKES_PACKING, when={"megatron-core": "<0.13"}),
        wrap(f"{_GPT}._preprocess", announce_packing, needed=_TAKES_PACKING, when={"megatron-core": ">=0.13"}),
    ],
)
