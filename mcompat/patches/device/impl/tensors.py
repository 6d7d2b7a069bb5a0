"""Send tensors that ask for a CUDA device to the CPU."""

from __future__ import annotations

from typing import Any

import torch
import torch.utils._device

from mcompat.engine import Function, Journal
from mcompat.engine.actions import install_wrapper

_CPU = torch.device("cpu")
_FACTORIES = (
    *("arange", "as_tensor", "asarray", "empty", "empty_strided", "eye", "full", "linspace", "logspace", "normal"),
    *("ones", "rand", "randint", "randn", "randperm", "scalar_tensor", "tensor", "tril_indices", "triu_indices"),
    *("zeros", "empty_like", "full_like", "ones_like", "rand_like", "randint_like", "randn_like", "zeros_like"),
)
_TENSOR_FACTORIES = ("new_empty", "new_full", "new_ones", "new_tensor", "new_zeros")
_TYPED_TENSORS = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")


def on_cpu(device: Any) -> Any:
    """The CPU for any way of naming a CUDA device; any other value unchanged."""
    if isinstance(device, torch.device):
        return _CPU if device.type in ("cuda", "cpu") else device
    if isinstance(device, str):
        return _CPU if device.startswith(("cuda", "cpu")) else device
    return _CPU if type(device) is int else device


def _redirect_factory(original: Function) -> Function:
    def factory(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = on_cpu(kwargs["device"])
        kwargs.pop("pin_memory", None)
        return original(*args, **kwargs)

    return factory


def _redirect_first_argument(original: Function) -> Function:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args:
            args = (on_cpu(args[0]), *args[1:])
        if "device" in kwargs:
            kwargs["device"] = on_cpu(kwargs["device"])
        # Bound first, because torch.compile in 2.6 fails on a call of the bare method of a C type.
        return original.__get__(self)(*args, **kwargs)

    return method


def _redirect_parsed_device(original: Function) -> Function:
    """`Module.to` and tensordict's `to` parse their arguments here, where a bare index means the accelerator."""

    def parse_to(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = on_cpu(kwargs["device"])
        return original(*map(on_cpu, args[:1]), *args[1:], **kwargs)

    return parse_to


def _stay(original: Function) -> Function:
    return lambda self, *args, **kwargs: self


def _copy(original: Function) -> Function:
    """Pinning copies, and code that offloads a tensor relies on that when it frees the source."""
    return lambda self, *args, **kwargs: self.clone()


class _EitherTypeName(str):
    """Megatron's optimizers accept only parameters whose `type()` is "torch.cuda.FloatTensor" and the like."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and str(self) == str(other).replace("torch.cuda.", "torch.")

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def _either_type(original: Function) -> Function:
    def type_(self: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dtype is None:
            return _EitherTypeName(original(self))
        return original(self, dtype.replace("cuda.", "") if isinstance(dtype, str) else dtype, *args, **kwargs)

    return type_


def _load_on_cpu(original: Function) -> Function:
    def restore_location(storage: Any, location: str) -> Any:
        return original(storage, "cpu" if location.startswith(("cuda", "cpu")) else location)

    return restore_location


def install(journal: Journal) -> None:
    # These tables are built once from torch's functions and must hold the real ones:
    # `with torch.device("meta")` consults the first, TorchScript the second.
    torch.utils._device._device_constructors()
    script_builtins = torch.jit._builtins._get_builtin_table()
    for name in _FACTORIES:
        operator = script_builtins.get(id(getattr(torch, name)))
        install_wrapper(journal, torch, name, _redirect_factory)
        journal.edits[-1].has_copies = False  # torch's own tables and modules keep the real function
        if operator:
            key = id(getattr(torch, name))
            script_builtins[key] = operator
            journal.on_undo(lambda key=key: script_builtins.pop(key))  # type: ignore[misc]
    for name in _TENSOR_FACTORIES:
        install_wrapper(journal, torch.Tensor, name, _redirect_factory)
    install_wrapper(journal, torch.Tensor, "to", _redirect_first_argument)
    install_wrapper(journal, torch._C._nn, "_parse_to", _redirect_parsed_device)
    install_wrapper(journal, torch.utils._device.DeviceContext, "__init__", _redirect_first_argument)
    for name in ("cuda", "record_stream"):
        install_wrapper(journal, torch.Tensor, name, _stay)
    install_wrapper(journal, torch.Tensor, "pin_memory", _copy)
    install_wrapper(journal, torch.Tensor, "type", _either_type)
    install_wrapper(journal, torch.serialization, "default_restore_location", _load_on_cpu)
    for kind in _TYPED_TENSORS:
        journal.set(torch.cuda, f"{kind}Tensor", getattr(torch, f"{kind}Tensor"))
