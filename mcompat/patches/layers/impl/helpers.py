"""What frameworks' own layers import from later releases."""

from __future__ import annotations

from typing import Any

import torch


def deprecate_inference_params(inference_context: Any, inference_params: Any) -> Any:
    """Whichever of the two names was given; the newer one wins."""
    return inference_params if inference_context is None else inference_context


class WrappedTensor:
    """Hands a tensor to a callee without the caller keeping it alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor: torch.Tensor | None = tensor

    def unwrap(self) -> torch.Tensor:
        tensor, self._tensor = self._tensor, None
        if tensor is None:
            raise RuntimeError("this WrappedTensor was unwrapped before")
        return tensor


def apply_module(m: torch.nn.Module, *, check_subclass: bool = True) -> Any:
    """The module itself: upstream's function exists to give its call a static type."""
    if check_subclass and not isinstance(m, torch.nn.Module):
        raise TypeError(f"apply_module() needs a torch.nn.Module, not {type(m).__name__}")
    return m
