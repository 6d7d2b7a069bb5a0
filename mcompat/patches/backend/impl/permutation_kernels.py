"""Triton kernels that copy each token to its experts' rows, and sum those rows back. A program takes one token."""

# Triton reads annotations as objects, so this file cannot postpone them.
from typing import Any

import triton
import triton.language as tl

_CHANNELS = 2048


@triton.jit
def _move(  # type: ignore[no-untyped-def]
    tokens, copies, places,
    experts: tl.constexpr, width: tl.constexpr, lanes: tl.constexpr, block: tl.constexpr, outward: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * block + tl.arange(0, block)
    inside = channel < width
    expert = tl.arange(0, lanes)
    rows = tl.load(places + token * experts + expert, expert < experts, -1)
    chosen = (rows >= 0).to(tl.int32)
    rank = tl.cumsum(chosen, 0) * chosen
    value = tl.zeros([block], tl.float32)
    if outward:
        value = tl.load(tokens + token * width + channel, inside, 0.0).to(tl.float32)
    for copy in range(tl.sum(chosen, 0)):
        cell = copies + tl.sum(tl.where(rank == copy + 1, rows, 0), 0) * width + channel
        if outward:
            tl.store(cell, value.to(copies.dtype.element_ty), inside)
        else:
            value += tl.load(cell, inside, 0.0).to(tl.float32)
    if not outward:
        tl.store(tokens + token * width + channel, value.to(tokens.dtype.element_ty), inside)


def _launch(tokens: Any, copies: Any, places: Any, outward: bool) -> None:
    width, experts = tokens.shape[1], places.shape[1]
    block = min(triton.next_power_of_2(width), _CHANNELS)
    grid = len(tokens), triton.cdiv(width, block)
    _move[grid](tokens, copies, places, experts, width, triton.next_power_of_2(experts), block, outward)


def spread(tokens: Any, places: Any, rows: int) -> Any:
    copies = tokens.new_empty(rows, tokens.shape[1])
    _launch(tokens.contiguous(), copies, places, True)
    return copies


def collect(copies: Any, places: Any) -> Any:
    tokens = copies.new_empty(len(places), copies.shape[1])
    _launch(tokens, copies.contiguous(), places, False)
    return tokens
