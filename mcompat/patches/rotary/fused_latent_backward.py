"""Latent attention's fused rope takes gradients of any strides, as from 0.14.

0.13 takes a view of them, which fails on those of TransformerEngine's unfused attention, the one that fp32 gets, in a
batch of several sequences. The patch makes them contiguous.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, mentions, not_, wrap

_KERNELS = "megatron.core.fusions.fused_mla_yarn_rope_apply"


def take_any_strides(original: Function) -> Function:
    def backward(ctx: Any, *gradients: Any) -> Any:
        return original(ctx, *(gradient.contiguous() for gradient in gradients))

    return backward


PATCH = Patch(
    id="fused-latent-backward",
    symptom="RuntimeError: view size is not compatible with input tensor's size and stride, in ApplyMLARotaryEmbKV",
    when={"megatron-core": ">=0.13,<0.14"},
    actions=[
        wrap(f"{_KERNELS}:ApplyMLARotaryEmb{part}.backward", take_any_strides, needed=not_(mentions("contiguous")))
        for part in ("Q", "KV")
    ],
)
