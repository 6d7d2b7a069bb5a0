"""A packed batch may state `max_seqlen_q` without the padding that `cu_seqlens_q_padded` counts.

Megatron sizes its rotary table by that number and rotates the padding too. Up to 0.19 that is a shape error, and on
every release the fused rope reads past the table's end. Under context parallelism TransformerEngine also divides the
number among the ranks, and may then leave out a sequence's last tokens. The patch raises it to the longest padded
sequence, at the cost of one wait for the device in each forward pass whose two sets of boundaries are distinct tensors.

It can go when Megatron does that itself.
"""

from __future__ import annotations

import copy
from typing import Any

from mcompat.engine import Function, Patch, has_parameter, wrap
from mcompat.patches.attention._shared import Argument, is_megatrons, packs_locally, rope_is_megatrons


def _is_capturing(bounds: Any) -> bool:
    import torch

    return bool(bounds.device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def _rotates_by_gather(layer: Any) -> bool:
    """`packed-attention` needs no rows of the table for the padding."""
    return packs_locally(layer) and is_megatrons(type(layer).forward) and rope_is_megatrons()


def count_padding(original: Function) -> Function:
    packing = Argument(original, "packed_seq_params")

    def forward(*args: Any, **kwargs: Any) -> Any:
        params = packing.get(args, kwargs)
        padded = getattr(params, "cu_seqlens_q_padded", None)
        if padded is None or padded is params.cu_seqlens_q or params.max_seqlen_q is None or _is_capturing(padded):
            return original(*args, **kwargs)
        if any(_rotates_by_gather(getattr(layer, "self_attention", None)) for layer in args[0].decoder.layers):
            return original(*args, **kwargs)
        longest = int(padded.diff().max())
        if longest > params.max_seqlen_q:
            params = copy.copy(params)
            params.max_seqlen_q = params.max_seqlen_kv = longest
            args = packing.set(args, kwargs, params)
        return original(*args, **kwargs)

    return forward


PATCH = Patch(
    id="packed-padding",
    symptom="RuntimeError: The size of tensor a must match the size of tensor b, in _apply_rotary_pos_emb_thd",
    when={"megatron-core": ">=0.11"},
    actions=[
        wrap(
            "megatron.core.models.gpt.gpt_model:GPTModel.forward",
            count_padding,
            needed=has_parameter("packed_seq_params"),
        )
    ],
)
