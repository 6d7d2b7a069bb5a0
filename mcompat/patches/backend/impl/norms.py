"""Layer and RMS norms. A zero-centred gamma is stored as its distance from one."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.functional import layer_norm, rms_norm

from mcompat.patches.attention.impl.triton_support import DTYPES, has_triton
from mcompat.patches.backend.impl.base import Stateless, in_autocast, materialize, parameter

_WIDEST = 16384  # the kernel holds a row in registers


def normalize(hidden: Any, weight: Any, bias: Any, eps: float, zero_centered: bool) -> Any:
    """An RMS norm if there is no bias."""
    fits = hidden.shape[-1:] == weight.shape and len(weight) <= _WIDEST and hidden.dtype in DTYPES and hidden.numel()
    if bias is None and fits and weight.device == hidden.device and has_triton(hidden.device):
        from mcompat.patches.backend.impl import norm_kernels

        return norm_kernels.RMSNorm.apply(hidden.contiguous(), weight, eps, zero_centered)
    if zero_centered or hidden.dtype != weight.dtype:
        # In 16 bits, adding one would round most of gamma away.
        wide = torch.promote_types(hidden.dtype, torch.float32)
        gamma, beta = weight.to(wide) + zero_centered, None if bias is None else bias.to(wide)
        return normalize(hidden.to(wide), gamma, beta, eps, False).to(hidden.dtype)
    if bias is None:
        return rms_norm(hidden, weight.shape, weight, eps)
    return layer_norm(hidden, weight.shape, weight, bias, eps)


def reset_norm(weight: Any, bias: Any, zero_centered: bool) -> None:
    torch.nn.init.constant_(weight, 0 if zero_centered else 1)
    if bias is not None:
        torch.nn.init.zeros_(bias)


class _Norm(Stateless):
    _has_bias: bool

    def __init__(
        self,
        normalized_shape: Any = None,
        eps: float = 1e-5,
        sequence_parallel: bool | None = None,
        params_dtype: Any = None,
        zero_centered_gamma: bool = False,
        hidden_size: int | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        size = hidden_size if normalized_shape is None else normalized_shape
        shape: Any = (size,) if isinstance(size, int) else size
        self.eps, self.zero_centered_gamma, self.sequence_parallel = eps, zero_centered_gamma, sequence_parallel
        for name in ("weight", "bias") if self._has_bias else ("weight",):
            setattr(self, name, parameter(*shape, device=device, dtype=params_dtype or dtype))
            getattr(self, name).sequence_parallel = bool(sequence_parallel)
        if not self.weight.is_meta:
            self.reset_parameters()

    def reset_parameters(self) -> None:
        materialize(self)
        reset_norm(self.weight, self.bias if self._has_bias else None, self.zero_centered_gamma)

    def forward(self, hidden: Any) -> Any:
        """The input is rounded to the weight's type, or autocast's, and the result has that type."""
        weight, bias = in_autocast(self.weight, self.bias if self._has_bias else None)
        return normalize(hidden.to(weight.dtype), weight, bias, self.eps, self.zero_centered_gamma).to(weight.dtype)


class LayerNorm(_Norm):
    _has_bias = True


class RMSNorm(_Norm):
    _has_bias = False
