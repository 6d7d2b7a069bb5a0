"""Row- and column-parallel linears, and the one that has a norm in front.

The collectives are torch's own: before 0.13 Megatron's know only the global group, and a layer here is given one.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist

from mcompat.patches.backend.impl import base, norms


def _gather(tensor: Any, group: Any) -> Any:
    whole = tensor.new_empty(len(tensor) * group.size(), *tensor.shape[1:])
    dist.all_gather_into_tensor(whole, tensor.contiguous(), group)
    return whole


def _sum(tensor: Any, group: Any, scatter: bool) -> tuple[Any, Any]:
    """The sum over the ranks, or this rank's rows of it, and the work to wait for. May overwrite `tensor`."""
    if not scatter:
        return tensor, dist.all_reduce(tensor, group=group, async_op=True)
    from megatron.core.utils import divide

    part = tensor.new_empty(divide(len(tensor), group.size()), *tensor.shape[1:])
    return part, dist.reduce_scatter_tensor(part, tensor, group=group, async_op=True)


@functools.cache
def _widens_products(device: Any) -> bool:
    return device.type == "cuda" and not torch.version.hip and hasattr(torch.ops.aten.addmm, "dtype_out")


def _weight_gradient(gradient: Any, inputs: Any, owner: Any) -> Any:
    total = base.main_grad_of(owner)
    if total is not None and total.dtype == inputs.dtype:
        total.addmm_(gradient.t(), inputs)
    elif total is not None and total.dtype == torch.float32 and _widens_products(total.device):
        torch.addmm(total, gradient.t(), inputs, out_dtype=torch.float32, out=total)
    else:  # DDP's hook adds it, as for Megatron's own linears
        return gradient.t() @ inputs
    return base.added_to_main_grad(owner)


class _Product(torch.autograd.Function):
    """Under sequence parallelism a column keeps only its own rows of the input, and gathers them again for backward."""

    @staticmethod
    def forward(ctx: Any, inputs: Any, weight: Any, bias: Any, layer: Any) -> Any:
        ctx.mode = layer.parallel_mode if layer.tp_size > 1 else None
        ctx.group, ctx.by_sequence = layer.tp_group, layer.sequence_parallel
        ctx.owner = weight if layer.fuse_wgrad_accumulation else None
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        if ctx.mode == "column" and ctx.by_sequence:
            inputs = _gather(inputs, ctx.group)
        # Not a view: autograd would forbid changing it in place.
        output = inputs.new_empty(*inputs.shape[:-1], len(weight))
        operands = inputs.reshape(-1, weight.shape[1]), weight.t()
        if bias is None:
            torch.mm(*operands, out=output.view(-1, len(weight)))
        else:
            torch.addmm(bias, *operands, out=output.view(-1, len(weight)))
        if ctx.mode == "row":
            output, work = _sum(output, ctx.group, ctx.by_sequence)
            work.wait()
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        inputs, weight = ctx.saved_tensors
        if ctx.mode == "row" and ctx.by_sequence:
            gradient = _gather(gradient, ctx.group)
        if ctx.mode == "column" and ctx.by_sequence and inputs is not None:
            inputs = _gather(inputs, ctx.group)
        rows = gradient.reshape(-1, len(weight))
        d_inputs = d_weight = work = None
        if ctx.needs_input_grad[0]:
            d_inputs = (rows @ weight).view(*gradient.shape[:-1], weight.shape[1])
            if ctx.mode == "column":
                d_inputs, work = _sum(d_inputs, ctx.group, ctx.by_sequence)
        if inputs is not None:
            d_weight = _weight_gradient(rows, inputs.reshape(-1, weight.shape[1]), ctx.owner)
        d_bias = rows.sum(0) if ctx.needs_input_grad[2] else None
        if work is not None:
            work.wait()
        return d_inputs, d_weight, d_bias, None


class Linear(base.Projection):
    def __init__(
        self, in_features: int, out_features: int, *, params_dtype: Any = None, device: Any = None, **options: Any
    ) -> None:
        super().__init__(in_features, out_features, **options)
        self.add_weights([""], device, params_dtype)

    def forward(self, inp: Any, is_first_microbatch: bool | None = None) -> Any:
        output = _project(self, inp)
        return (output, base.in_autocast(self.bias)[0]) if self.return_bias else output


def _project(layer: Any, inputs: Any) -> Any:
    inputs, weight, bias = base.in_autocast(inputs, layer.weight, layer.bias if layer.apply_bias else None)
    if inputs.shape[-1] != weight.shape[1]:
        raise ValueError(f"{type(layer).__name__} takes {weight.shape[1]} features, not a shape of {inputs.shape}")
    if bias is not None and layer.parallel_mode == "row":  # added once, after the ranks' sum
        return _Product.apply(inputs, weight, None, layer) + bias
    return _Product.apply(inputs, weight, bias, layer)


class LayerNormLinear(base.Projection):
    """Not a `Linear`: frameworks tell the two apart by `isinstance`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        *,
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        params_dtype: Any = None,
        device: Any = None,
        **options: Any,
    ) -> None:
        if normalization not in ("LayerNorm", "RMSNorm"):
            raise ValueError(f"normalization must be 'LayerNorm' or 'RMSNorm', not {normalization!r}")
        super().__init__(in_features, out_features, **options)
        self.eps, self.normalization, self.zero_centered_gamma = eps, normalization, zero_centered_gamma
        self.return_layernorm_output = return_layernorm_output
        self.return_layernorm_output_gathered = return_layernorm_output_gathered
        self.layer_norm_weight = base.parameter(self.in_features, device=device, dtype=params_dtype)
        has_bias = normalization == "LayerNorm"
        self.layer_norm_bias = base.parameter(self.in_features, device=device, dtype=params_dtype) if has_bias else None
        for parameter in self.parameters():
            vars(parameter).update(sequence_parallel=self.sequence_parallel)
        self.add_weights([""], device, params_dtype)

    def reset_parameters(self, defer_init: bool = False) -> None:
        super().reset_parameters(defer_init)
        if not defer_init:
            norms.reset_norm(self.layer_norm_weight, self.layer_norm_bias, self.zero_centered_gamma)

    def forward(self, inp: Any, is_first_microbatch: bool | None = None) -> Any:
        normed = norms.normalize(inp, self.layer_norm_weight, self.layer_norm_bias, self.eps, self.zero_centered_gamma)
        outputs = [_project(self, normed)]
        if self.return_bias:
            outputs += base.in_autocast(self.bias)
        if self.return_layernorm_output:
            if self.return_layernorm_output_gathered and self.sequence_parallel:
                from megatron.core.tensor_parallel import gather_from_sequence_parallel_region

                normed = gather_from_sequence_parallel_region(normed, group=self.tp_group)
            outputs.append(normed)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)
