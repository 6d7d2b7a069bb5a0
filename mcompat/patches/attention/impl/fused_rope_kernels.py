"""Triton kernels for the split, RMS norm and rope of a QKV projection.

A token's projection is `groups` runs of `queries` query heads, one key head and one value head. A program takes
`_TOKENS` tokens of one group, and holds each head as its two halves, since rope mixes them. Programs follow
the projection's order in memory, so the groups of a token find its rows of the tables in the cache.
"""

# Triton reads annotations as objects, so this file cannot postpone them.
from typing import Any

import torch
import triton
import triton.language as tl

_TOKENS = 16


@triton.jit
def _load(pointer, offsets, mask, half: tl.constexpr):  # type: ignore[no-untyped-def]
    first = tl.load(pointer + offsets, mask, 0.0)
    second = tl.load(pointer + offsets + half, mask, 0.0)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def _store(pointer, offsets, mask, half: tl.constexpr, first, second):  # type: ignore[no-untyped-def]
    tl.store(pointer + offsets, first.to(pointer.dtype.element_ty), mask)
    tl.store(pointer + offsets + half, second.to(pointer.dtype.element_ty), mask)


@triton.jit
def _inverse_rms(x1, x2, eps, half: tl.constexpr):  # type: ignore[no-untyped-def]
    return tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1) / (2 * half) + eps)[:, None]


@triton.jit
def _rotate_heads(  # type: ignore[no-untyped-def]
    mixed, source, output, target, weight, eps, cos1, cos2, sin1, sin2, channel, mask,
    heads: tl.constexpr, half: tl.constexpr, normed: tl.constexpr,
):  # fmt: skip
    for head in range(heads):
        x1, x2 = _load(mixed, source + head * 2 * half, mask, half)
        if normed:
            w1, w2 = _load(weight, channel, channel < half, half)
            scale = _inverse_rms(x1, x2, eps, half)
            x1, x2 = x1 * scale * w1, x2 * scale * w2
        _store(output, target + head * 2 * half, mask, half, x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2)


@triton.jit
def _unrotate_heads(  # type: ignore[no-untyped-def]
    mixed, d_mixed, source, d_output, target, weight, d_weight, eps, cos1, cos2, sin1, sin2, channel, mask,
    heads: tl.constexpr, half: tl.constexpr, normed: tl.constexpr,
):  # fmt: skip
    dw1, dw2 = tl.zeros_like(cos1), tl.zeros_like(cos1)
    for head in range(heads):
        g1, g2 = _load(d_output, target + head * 2 * half, mask, half)
        d1, d2 = g1 * cos1 + g2 * sin2, g2 * cos2 - g1 * sin1
        if normed:
            w1, w2 = _load(weight, channel, channel < half, half)
            x1, x2 = _load(mixed, source + head * 2 * half, mask, half)
            scale = tl.where(mask, _inverse_rms(x1, x2, eps, half), 0.0)
            x1, x2 = x1 * scale, x2 * scale
            dw1, dw2 = dw1 + d1 * x1, dw2 + d2 * x2
            d1, d2 = d1 * w1, d2 * w2
            along = (tl.sum(d1 * x1 + d2 * x2, 1) / (2 * half))[:, None]
            d1, d2 = (d1 - x1 * along) * scale, (d2 - x2 * along) * scale
        _store(d_mixed, source + head * 2 * half, mask, half, d1, d2)
    if normed:
        _store(d_weight, channel, channel < half, half, tl.sum(dw1, 0)[None, :], tl.sum(dw2, 0)[None, :])


@triton.jit
def _locate(cos, sin, tokens, groups, half: tl.constexpr, block: tl.constexpr, lanes: tl.constexpr):  # type: ignore[no-untyped-def]
    """This program's (token, group) pairs, its channels, which of them exist, and their rows of the tables."""
    token = (tl.program_id(0) // groups).to(tl.int64) * block + tl.arange(0, block)[:, None]
    channel = tl.arange(0, lanes)[None, :]
    mask = (token < tokens) & (channel < half)
    cos1, cos2 = _load(cos, token * 2 * half + channel, mask, half)
    sin1, sin2 = _load(sin, token * 2 * half + channel, mask, half)
    return token * groups + tl.program_id(0) % groups, channel, mask, cos1, cos2, sin1, sin2


@triton.jit(do_not_specialize=["tokens"])
def _forward(  # type: ignore[no-untyped-def]
    mixed, query, key, value, q_weight, k_weight, cos, sin, eps, tokens, groups,
    queries: tl.constexpr, half: tl.constexpr, normed: tl.constexpr, block: tl.constexpr, lanes: tl.constexpr,
):  # fmt: skip
    pair, channel, mask, cos1, cos2, sin1, sin2 = _locate(cos, sin, tokens, groups, half, block, lanes)
    source = pair * (queries + 2) * 2 * half + channel
    many, one = pair * queries * 2 * half + channel, pair * 2 * half + channel
    _rotate_heads(
        mixed, source, query, many, q_weight, eps, cos1, cos2, sin1, sin2, channel, mask, queries, half, normed
    )
    source += queries * 2 * half
    _rotate_heads(mixed, source, key, one, k_weight, eps, cos1, cos2, sin1, sin2, channel, mask, 1, half, normed)
    v1, v2 = _load(mixed, source + 2 * half, mask, half)
    _store(value, one, mask, half, v1, v2)


@triton.jit(do_not_specialize=["tokens"])
def _backward(  # type: ignore[no-untyped-def]
    mixed, d_mixed, d_query, d_key, d_value, q_weight, k_weight, d_weights, cos, sin, eps, tokens, groups,
    queries: tl.constexpr, half: tl.constexpr, normed: tl.constexpr, block: tl.constexpr, lanes: tl.constexpr,
):  # fmt: skip
    pair, channel, mask, cos1, cos2, sin1, sin2 = _locate(cos, sin, tokens, groups, half, block, lanes)
    source = pair * (queries + 2) * 2 * half + channel
    many, one = pair * queries * 2 * half + channel, pair * 2 * half + channel
    # Each program writes its own share of the weights' gradients: atomic adds would not be deterministic.
    share = d_weights + tl.program_id(0).to(tl.int64) * 4 * half
    _unrotate_heads(
        mixed, d_mixed, source, d_query, many, q_weight, share, eps, cos1, cos2, sin1, sin2, channel, mask,
        queries, half, normed,
    )  # fmt: skip
    source += queries * 2 * half
    _unrotate_heads(
        mixed, d_mixed, source, d_key, one, k_weight, share + 2 * half, eps, cos1, cos2, sin1, sin2, channel, mask,
        1, half, normed,
    )  # fmt: skip
    v1, v2 = _load(d_value, one, mask, half)
    _store(d_mixed, source + 2 * half, mask, half, v1, v2)


class SplitNormRotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, mixed: Any, q_weight: Any, k_weight: Any, eps: float, cos: Any, sin: Any, groups: int, queries: int
    ) -> tuple[Any, Any, Any]:
        tokens, channels = cos.shape
        # The kernels address memory by this shape, and `view` rejects any other.
        mixed = mixed.contiguous().view(len(mixed), tokens // len(mixed), groups * (queries + 2) * channels)
        query, key, value = (mixed.new_empty(*mixed.shape[:2], groups * heads, channels) for heads in (queries, 1, 1))
        normed, half = q_weight is not None, channels // 2
        ctx.grid, ctx.lanes = (-(-tokens // _TOKENS) * groups,), 1 << (half - 1).bit_length()
        ctx.scalars = (eps, tokens, groups, queries, half, normed, _TOKENS, ctx.lanes)
        ctx.shape, ctx.normed = mixed.shape, normed
        # Without a norm the kernels read neither the weights nor, going backward, the projection.
        kept = (mixed, q_weight, k_weight) if normed else (cos, cos, cos)
        _forward[ctx.grid](mixed, query, key, value, *kept[1:], cos, sin, *ctx.scalars)
        ctx.save_for_backward(*kept, cos, sin)
        return query, key, value

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        mixed, q_weight, k_weight, cos, sin = ctx.saved_tensors
        d_mixed = gradients[0].new_empty(ctx.shape)
        shares = cos.new_empty(ctx.grid[0], 2, cos.shape[1]) if ctx.normed else cos
        dense = [gradient.contiguous() for gradient in gradients]
        warps = min(max(ctx.lanes // 32, 1), 8)  # tuned on an H200
        _backward[ctx.grid](mixed, d_mixed, *dense, q_weight, k_weight, shares, cos, sin, *ctx.scalars, num_warps=warps)
        d_weights = shares.sum(0).to(q_weight.dtype).unbind() if ctx.normed else (None, None)
        return d_mixed, *d_weights, None, None, None, None, None
