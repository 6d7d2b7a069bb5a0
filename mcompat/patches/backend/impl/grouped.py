"""The linears of all local experts in one module. Each expert's rows follow those of the one before."""

from __future__ import annotations

import functools
from itertools import accumulate
from typing import Any

import torch

from mcompat.patches.backend.impl import base


@functools.cache
def _has_grouped_product(device: Any) -> bool:
    if device.type != "cuda" or torch.version.hip or not hasattr(torch, "_grouped_mm"):
        return False
    return torch.cuda.get_device_capability(device)[0] == 9 or hasattr(torch.nn.functional, "grouped_mm")


def _fits_kernel(inputs: Any, weights: Any) -> bool:
    aligned = not any(size % 8 for size in weights[0].shape) and len(weights) < 1024
    return inputs.dtype == torch.bfloat16 and len(inputs) > 0 and aligned and _has_grouped_product(inputs.device)


def _multiply(rows: Any, weights: Any, counts: list[int], ends: Any, transpose: bool) -> Any:
    if ends is not None:
        # The kernel wants one tensor, and DDP decides where the parameters lie. The copy is not kept.
        stack = torch.stack(weights)
        return torch._grouped_mm(rows, stack.mT if transpose else stack, ends)
    output = rows.new_empty(len(rows), weights[0].shape[0 if transpose else 1])
    for part, weight, result in zip(rows.split(counts), weights, output.split(counts), strict=True):
        torch.mm(part, weight.t() if transpose else weight, out=result)
    return output


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Any, counts: list[int], *weights: Any) -> Any:
        ctx.counts, ctx.ends = counts, None
        if _fits_kernel(inputs, weights):
            ends = torch.tensor(list(accumulate(counts)), dtype=torch.int32, device="cpu", pin_memory=True)
            ctx.ends = ends.to(inputs.device, non_blocking=True)
        ctx.save_for_backward(inputs if any(ctx.needs_input_grad[2:]) else None, *weights)
        return _multiply(inputs, weights, counts, ctx.ends, transpose=True)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        inputs, *weights = ctx.saved_tensors
        gradient, counts = gradient.contiguous(), ctx.counts
        d_inputs = _multiply(gradient, weights, counts, ctx.ends, transpose=False) if ctx.needs_input_grad[0] else None
        if inputs is None:
            return d_inputs, None, *[None] * len(weights)
        if ctx.ends is None:
            d_weights = [g.t() @ x for g, x in zip(gradient.split(counts), inputs.split(counts), strict=True)]
        else:
            d_weights = list(torch._grouped_mm(gradient.t(), inputs, ctx.ends).unbind())
            for index in (index for index, count in enumerate(counts) if not count):
                d_weights[index].zero_()
        return d_inputs, None, *d_weights


class GroupedLinear(base.Projection):
    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        *,
        params_dtype: Any = None,
        device: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(in_features, out_features, **options)
        self.num_gemms = num_gemms
        self.add_weights([str(index) for index in range(num_gemms)], device, params_dtype)

    def forward(self, inp: Any, m_splits: Any, is_first_microbatch: bool | None = None) -> Any:
        counts = m_splits.tolist() if isinstance(m_splits, torch.Tensor) else list(m_splits)
        rows, *weights = base.in_autocast(inp.flatten(0, -2), *(getattr(self, name) for name in self.weight_names))
        if len(counts) != self.num_gemms or sum(counts) != len(rows):
            raise ValueError(f"{self.num_gemms} experts cannot share {len(rows)} rows as {counts}")
        output = _GroupedProduct.apply(rows.contiguous(), counts, *weights)
        biases = base.in_autocast(*(getattr(self, name) for name in self.bias_names)) if self.use_bias else ()
        if self.apply_bias:
            output = torch.cat([part + bias for part, bias in zip(output.split(counts), biases, strict=True)])
        output = output if inp.dim() == 2 else output.unflatten(0, inp.shape[:-1])
        return (output, list(biases)) if self.return_bias else output
