"""What the backend's modules share: an empty `_extra_state`, and the way that parameters are made and marked."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, NoReturn

import torch

from mcompat.errors import UnsupportedError
from mcompat.patches.checkpoint.impl import extra_state


def not_implemented(what: str) -> NoReturn:
    raise UnsupportedError(
        f"{what} is not implemented by mcompat's torch backend. It needs TransformerEngine and a GPU."
    )


def refuse_set(options: dict[str, Any]) -> None:
    """Options that the backend lacks are harmless while they are off."""
    for name, value in options.items():
        if value:
            not_implemented(f"{name}={value!r}")


class Stateless(torch.nn.Module):
    """Has the key under which TransformerEngine keeps its FP8 scales, which nothing reads without FP8."""

    def get_extra_state(self) -> torch.Tensor:
        return torch.empty(0, dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Any) -> None:
        extra_state.drop(state)


class TransformerEngineModule(Stateless):
    fp8 = fp8_calibration = primary_weights_in_fp8 = save_original_input = False

    def __init__(self, tp_group: Any, tp_size: int) -> None:
        super().__init__()
        self.fp8_meta = {"fp8_checkpoint": False}
        self.tp_group = tp_group
        self.tp_size: int = tp_size if tp_group is None else torch.distributed.get_world_size(tp_group)

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        self.tp_group = tp_group

    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        """Megatron calls this before it loads grouped experts."""

    def backward_dw(self) -> None:
        """No weight's gradient is ever delayed."""


def parameter(*shape: int, device: Any, dtype: Any) -> torch.nn.Parameter:
    device = torch.cuda.current_device() if device in (None, "cuda") else device
    return torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))


def materialize(module: torch.nn.Module) -> None:
    """Move parameters off the meta device, with their marks."""
    for name, old in module.named_parameters(recurse=False):
        if old.is_meta:
            setattr(module, name, parameter(*old.shape, device=None, dtype=old.dtype))
            vars(getattr(module, name)).update(vars(old))


class Projection(TransformerEngineModule):
    """One or more weights of one shape, each with a bias or an empty tensor in its place."""

    ub_overlap_ag = ub_overlap_ag_fprop = ub_overlap_ag_dgrad = False  # LoRA libraries read these

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: Any = None,
        rng_tracker_name: str | None = None,
        init_method: Any = None,
        bias: bool = True,
        return_bias: bool = False,
        parallel_mode: str | None = None,
        ub_name: str | None = None,
        name: str | None = None,
        **others: Any,
    ) -> None:
        from megatron.core.utils import divide

        refuse_set(others)
        super().__init__(tp_group, tp_size)
        self.in_features: int = divide(in_features, self.tp_size) if parallel_mode == "row" else in_features
        self.out_features: int = divide(out_features, self.tp_size) if parallel_mode == "column" else out_features
        self.parallel_mode, self.sequence_parallel = parallel_mode, sequence_parallel and self.tp_size > 1
        self.use_bias, self.return_bias, self.apply_bias = bias, return_bias, bias and not return_bias
        self.fuse_wgrad_accumulation, self.ub_name, self.name = fuse_wgrad_accumulation, ub_name, name
        self.get_rng_state_tracker, self.rng_tracker_name = get_rng_state_tracker, rng_tracker_name
        self.init_method = init_method

    def add_weights(self, suffixes: list[str], device: Any, dtype: Any) -> None:
        self.weight_names = [f"weight{suffix}" for suffix in suffixes]
        self.bias_names = [f"bias{suffix}" for suffix in suffixes]
        for weight_name, bias_name in zip(self.weight_names, self.bias_names, strict=True):
            weight = parameter(self.out_features, self.in_features, device=device, dtype=dtype)
            setattr(self, weight_name, weight)
            dimension = 1 if self.parallel_mode == "row" else 0
            vars(weight).update(tensor_model_parallel=True, partition_dim=dimension, partition_stride=1)
            bias = parameter(self.out_features if self.use_bias else 0, device=device, dtype=dtype)
            if self.parallel_mode == "row":
                vars(bias).update(sequence_parallel=self.sequence_parallel)
            elif self.parallel_mode == "column":
                vars(bias).update(tensor_model_parallel=True, partition_dim=0, partition_stride=1)
            setattr(self, bias_name, bias if self.use_bias else bias.detach())
        self.reset_parameters(defer_init=weight.is_meta)

    def reset_parameters(self, defer_init: bool = False) -> None:
        if defer_init:
            return
        materialize(self)
        stream = (self.rng_tracker_name,) if self.rng_tracker_name else ()
        for weight_name, bias_name in zip(self.weight_names, self.bias_names, strict=True):
            weight = getattr(self, weight_name)
            with self.get_rng_state_tracker().fork(*stream) if self.get_rng_state_tracker else nullcontext():
                self.init_method(weight) if self.init_method else torch.nn.init.normal_(weight, std=0.023)
            torch.nn.init.zeros_(getattr(self, bias_name))


def in_autocast(*tensors: Any) -> Any:
    """The tensors in autocast's type, if it is on: it does not reach into a backward pass."""
    device = tensors[0].device.type
    if not torch.is_autocast_enabled(device):
        return tensors
    return [None if tensor is None else tensor.to(torch.get_autocast_dtype(device)) for tensor in tensors]


def main_grad_of(weight: Any) -> Any:
    """The buffer of Megatron's DDP that this weight's gradient may be added to directly, or None."""
    takes_it = hasattr(weight, "grad_added_to_main_grad") and not hasattr(weight, "__fsdp_param__")
    return getattr(weight, "main_grad", None) if takes_it else None


def added_to_main_grad(weight: Any) -> torch.Tensor:
    """What to hand autograd then. DDP's hook needs some gradient, and reads it only for a shared weight."""
    weight.grad_added_to_main_grad = True
    return torch.zeros_like(weight) if getattr(weight, "zero_out_wgrad", False) else torch.empty_like(weight)
