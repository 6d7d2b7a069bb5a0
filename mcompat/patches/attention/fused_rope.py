"""On packed batches, one Triton kernel splits the QKV projection, norms queries and keys, and applies rope.

Megatron spends dozens of kernel launches on this in each layer, forward and backward, and at usual batch sizes the
host's launches set the time. The kernel computes in fp32 and rounds once.

It runs on an NVIDIA GPU that has Triton, for Megatron's own `SelfAttention` with the local attention, torch's
`RMSNorm` or no norm on queries and keys, and rope over whole heads. Every other layer takes Megatron's own steps:
one with interleaved, partial or YaRN rope, an output gate, a hook on either norm, or a framework's own projection or
rope. Unpacked batches take it only on the torch backend.

The range is closed because the kernel stands for the rest of `get_query_key_value_tensors`, to which a new release
may add a step.
"""

from __future__ import annotations

import sys
from types import FunctionType
from typing import Any

from mcompat.engine import Function, Patch, has_parameter, wrap
from mcompat.patches.attention._shared import (
    ATTENTION_MODULE,
    ROPE_UTILS,
    Argument,
    is_megatrons,
    packs_locally,
    rope_is_megatrons,
    wrap_attention_layer,
)


def _projects_here(layer: Any) -> bool:
    """Whether the layer's projection is this file's wrapper of Megatron's own. Anyone else's expects no rope yet."""
    method = getattr(layer.get_query_key_value_tensors, "__func__", None)
    return type(method) is FunctionType and method.__globals__ is globals() and is_megatrons(method)


def _skips_only_megatrons(layer: Any) -> bool:
    """Whether the steps that the kernel stands for, after the projection, are all Megatron's own."""
    utils = sys.modules[ROPE_UTILS]
    steps = (layer._adjust_key_value_for_inference, utils._apply_rotary_pos_emb_bshd, utils._rotate_half)
    return rope_is_megatrons() and all(map(is_megatrons, steps))


def hand_over_table(original: Function) -> Function:
    packing, hidden, table, memory = (
        Argument(original, name)
        for name in ("packed_seq_params", "hidden_states", "rotary_pos_emb", "key_value_states")
    )
    caches = [Argument(original, name) for name in ("inference_context", "inference_params")]

    def forward(*args: Any, **kwargs: Any) -> Any:
        params, layer = packing.get(args, kwargs), args[0]
        # The local attention's unpacked batches keep Megatron's rounding.
        is_ours = packs_locally(layer) if params is not None else hasattr(layer.core_attention, "mcompat_packs")
        if not is_ours or not _projects_here(layer) or any(cache.get(args, kwargs) is not None for cache in caches):
            return original(*args, **kwargs)
        from mcompat.patches.attention.impl import boundaries, fused_rope

        hidden_states = hidden.get(args, kwargs)
        if not fused_rope.fits(layer, hidden_states, table.get(args, kwargs)) or not _skips_only_megatrons(layer):
            return original(*args, **kwargs)
        params = params and boundaries.checked(params, layer.core_attention, hidden_states.device)
        rope = fused_rope.FusedRope(table.get(args, kwargs), params and params.cu_seqlens_q.mcompat_layout, layer)
        # Self-attention passes `key_value_states` to its projection and has no other use for it.
        for argument, value in ((packing, params), (table, None), (memory, rope)):
            args = argument.set(args, kwargs, value)
        return original(*args, **kwargs)

    return forward


def project_and_rotate(original: Function) -> Function:
    def get_query_key_value_tensors(
        self: Any, hidden_states: Any, key_value_states: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if key_value_states is not None and hasattr(key_value_states, "split_and_rotate"):
            return key_value_states.split_and_rotate(self.linear_qkv(hidden_states)[0])
        return original(self, hidden_states, key_value_states, *args, **kwargs)

    return get_query_key_value_tensors


PATCH = Patch(
    id="packed-fused-rope",
    symptom="On a GPU, a packed step waits on the host's kernel launches",
    when={"megatron-core": ">=0.11,<0.22"},
    actions=[
        *wrap_attention_layer(hand_over_table),
        wrap(
            f"{ATTENTION_MODULE}:SelfAttention.get_query_key_value_tensors",
            project_and_rotate,
            needed=has_parameter("key_value_states"),
        ),
    ],
)
