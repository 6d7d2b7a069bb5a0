"""Megatron's local attention takes packed (THD) batches, so they run without TransformerEngine.

Outputs and gradients equal those of the sequences run one by one. The kernel is torch's variable-length fused
attention on a GPU in bf16 or fp16, and scaled dot-product attention otherwise. Boundaries are checked once for each
batch. Rope takes one gather. A framework's own `_apply_rotary_pos_emb_thd` runs in its place, except on a multimodal
table of the whole batch.

Refused by name: `window_size`, `attention_bias`, `softmax_type`, `attn_logit_softcapping`, a mask that hides keys
within a sequence, different boundaries for queries and keys, a KV cache, and CUDA graph capture. Layers with
TransformerEngine's attention are not touched, nor is their rope.

It can go when `DotProductAttention` takes `packed_seq_params`.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, has_parameter, mentions, refuse, wrap
from mcompat.patches.attention._shared import (
    CORE_ATTENTION,
    ROPE_UTILS,
    Argument,
    packs_locally,
    segments_rotate_as_megatron,
    wrap_attention_layer,
)

_LATENT = "megatron.core.transformer.multi_latent_attention:MultiLatentAttention.forward"


def accept_packed(original: Function) -> Function:
    def forward(
        self: Any,
        query: Any,
        key: Any,
        value: Any,
        attention_mask: Any,
        attn_mask_type: Any = None,
        attention_bias: Any = None,
        packed_seq_params: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        inputs = (self, query, key, value, attention_mask, attn_mask_type, attention_bias, packed_seq_params)
        if packed_seq_params is None:
            return original(*inputs, *args, **kwargs)
        from mcompat.patches.attention.impl.attention import packed

        return packed(*inputs, *args, **kwargs)

    vars(forward)["mcompat_packs"] = True
    return forward


def check_boundaries(original: Function) -> Function:
    packing, hidden = Argument(original, "packed_seq_params"), Argument(original, "hidden_states")
    caches = [Argument(original, name) for name in ("inference_context", "inference_params")]

    def forward(*args: Any, **kwargs: Any) -> Any:
        params = packing.get(args, kwargs)
        if params is not None and packs_locally(args[0]):
            from mcompat.patches.attention.impl.boundaries import checked

            if any(cache.get(args, kwargs) is not None for cache in caches):
                refuse("a KV cache with packed sequences", why="the local attention would mix the sequences' keys")
            params = checked(params, args[0].core_attention, hidden.get(args, kwargs).device)
            args = packing.set(args, kwargs, params)
        return original(*args, **kwargs)

    return forward


def _left_to_a_framework(table: Any, config: Any, layout: Any) -> bool:
    """A whole batch's multimodal table never is: a wrapper may pass it on to Megatron, which misreads it up to 0.14."""
    if segments_rotate_as_megatron():
        return False
    return getattr(config, "mrope_section", None) is None or len(table) != layout.total


def rotate_by_gather(original: Function) -> Function:
    def apply_rotary_pos_emb(t: Any, freqs: Any, config: Any, cu_seqlens: Any = None, *args: Any, **kwargs: Any) -> Any:
        layout = None if cu_seqlens is None else getattr(cu_seqlens, "mcompat_layout", None)
        if layout is None or _left_to_a_framework(freqs, config, layout):
            return original(t, freqs, config, cu_seqlens, *args, **kwargs)
        from mcompat.patches.attention.impl import boundaries, rope

        boundaries.check_tokens(layout, *t.shape[:-2])
        rows = rope.rows_for_tokens(freqs, layout, config)
        rotated = original(t if t.dim() == 4 else t.unsqueeze(1), rows, config, None, *args, **kwargs)
        return rotated if t.dim() == 4 else rotated.squeeze(1)

    return apply_rotary_pos_emb


_TAKES_PACKING = has_parameter("packed_seq_params")

PATCH = Patch(
    id="packed-attention",
    symptom="AssertionError: Packed sequence is not supported by DotProductAttention.",
    when={"megatron-core": ">=0.11"},
    actions=[
        wrap(f"{CORE_ATTENTION}.forward", accept_packed, needed=_TAKES_PACKING),
        *wrap_attention_layer(check_boundaries),
        wrap(_LATENT, check_boundaries, needed=_TAKES_PACKING),
        wrap(f"{ROPE_UTILS}:apply_rotary_pos_emb", rotate_by_gather, confirm=mentions("_apply_rotary_pos_emb_bshd")),
    ],
    covers=[f"{CORE_ATTENTION}.forward(packed_seq_params)"],
)
