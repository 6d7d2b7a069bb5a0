"""The RMS norm in Triton. It keeps only its input, and goes backward in one pass where torch takes two."""

# Triton reads annotations as objects, so this file cannot postpone them.
from typing import Any

import torch
import triton
import triton.language as tl

_TILE = 4096  # elements that a program holds at a time
_SHARES = 264  # programs that go backward; each sums its own share of the weight's gradient, in a fixed order


@triton.jit
def _normed(hidden, tile, rows, eps, width: tl.constexpr, lanes: tl.constexpr, height: tl.constexpr):  # type: ignore[no-untyped-def]
    row, channel = tile.to(tl.int64) * height + tl.arange(0, height)[:, None], tl.arange(0, lanes)[None, :]
    cells, inside = row * width + channel, (row < rows) & (channel < width)
    values = tl.load(hidden + cells, inside, 0.0).to(tl.float32)
    scale = tl.where(row < rows, tl.rsqrt(tl.sum(values * values, 1)[:, None] / width + eps), 0.0)
    return values * scale, scale, cells, inside


@triton.jit
def _gamma(weight, shift: tl.constexpr, width: tl.constexpr, lanes: tl.constexpr):  # type: ignore[no-untyped-def]
    channel = tl.arange(0, lanes)[None, :]
    return tl.load(weight + channel, channel < width, 0.0).to(tl.float32) + shift


@triton.jit(do_not_specialize=["rows"])
def _forward(  # type: ignore[no-untyped-def]
    hidden, weight, output, rows, eps,
    shift: tl.constexpr, width: tl.constexpr, lanes: tl.constexpr, height: tl.constexpr,
):  # fmt: skip
    normed, _, cells, inside = _normed(hidden, tl.program_id(0), rows, eps, width, lanes, height)
    tl.store(output + cells, (normed * _gamma(weight, shift, width, lanes)).to(output.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows"])
def _backward(  # type: ignore[no-untyped-def]
    hidden, weight, d_output, d_hidden, shares, rows, eps,
    shift: tl.constexpr, width: tl.constexpr, lanes: tl.constexpr, height: tl.constexpr, stages: tl.constexpr,
):  # fmt: skip
    gamma, d_gamma = _gamma(weight, shift, width, lanes), tl.zeros([height, lanes], tl.float32)
    for tile in tl.range(0, (rows + height - 1) // height, tl.num_programs(0), num_stages=stages):
        normed, scale, cells, inside = _normed(hidden, tile + tl.program_id(0), rows, eps, width, lanes, height)
        gradient = tl.load(d_output + cells, inside, 0.0).to(tl.float32)
        d_gamma += gradient * normed
        gradient *= gamma
        along = tl.sum(gradient * normed, 1)[:, None] / width
        tl.store(d_hidden + cells, ((gradient - normed * along) * scale).to(d_hidden.dtype.element_ty), inside)
    channel = tl.arange(0, lanes)
    tl.store(shares + tl.program_id(0) * width + channel, tl.sum(d_gamma, 0), channel < width)


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Any, weight: Any, eps: float, zero_centered: bool) -> Any:
        width = len(weight)
        rows, lanes = hidden.numel() // width, 1 << (width - 1).bit_length()
        height = max(_TILE // lanes, 1)
        ctx.tiles, ctx.scalars = -(-rows // height), (rows, eps, int(zero_centered), width, lanes, height)
        ctx.save_for_backward(hidden, weight)
        output = torch.empty_like(hidden)
        _forward[(ctx.tiles,)](hidden, weight, output, *ctx.scalars, num_warps=8)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Any) -> tuple[Any, Any, None, None]:
        hidden, weight = ctx.saved_tensors
        d_hidden = torch.empty_like(hidden)
        shares = hidden.new_empty(min(ctx.tiles, _SHARES), len(weight), dtype=torch.float32)
        # Tiles are loaded ahead into shared memory, which has no room for wider rows. Tuned on an H200.
        stages, warps = (3, 4) if len(weight) <= _TILE else (1, 8)
        tensors = hidden, weight, gradient.contiguous(), d_hidden, shares
        _backward[(len(shares),)](*tensors, *ctx.scalars, stages, num_warps=warps)
        return d_hidden, shares.sum(0).to(weight.dtype), None, None
