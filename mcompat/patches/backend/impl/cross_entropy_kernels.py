"""Triton kernels for the cross entropy. Each reads the logits once, in their own type, and computes in fp32."""

# Triton reads annotations as objects, so this file cannot postpone them.
from typing import Any

import torch
import triton
import triton.language as tl

_BLOCK = 4096


@triton.jit
def _log_sum_exp(logits, totals, width: tl.constexpr, block: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0).to(tl.int64)
    top, total = -1e30, 0.0  # finite, so that a block of masked logits gives no NaN
    for start in range(0, width, block):
        column = start + tl.arange(0, block)
        values = tl.load(logits + row * width + column, column < width, float("-inf")).to(tl.float32)
        higher = tl.maximum(top, tl.max(values, 0))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(values - higher), 0)
        top = higher
    tl.store(totals + row, top + tl.log(total))


@triton.jit
def _gradient(logits, totals, labels, scales, width: tl.constexpr, block: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0).to(tl.int64)
    total, label, scale = tl.load(totals + row), tl.load(labels + row), tl.load(scales + row)
    for start in range(0, width, block):
        column = start + tl.arange(0, block)
        cells = logits + row * width + column
        chance = tl.exp(tl.load(cells, column < width, 0.0).to(tl.float32) - total)
        tl.store(
            cells, (tl.where(column == label, chance - 1, chance) * scale).to(logits.dtype.element_ty), column < width
        )


def log_sum_exp(rows: Any) -> Any:
    totals = rows.new_empty(len(rows), dtype=torch.float32)
    _log_sum_exp[(len(rows),)](rows, totals, rows.shape[1], _BLOCK, num_warps=8)
    return totals


def overwrite_with_gradient(rows: Any, totals: Any, labels: Any, scales: Any) -> None:
    _gradient[(len(rows),)](rows, totals, labels, scales, rows.shape[1], _BLOCK, num_warps=8)
