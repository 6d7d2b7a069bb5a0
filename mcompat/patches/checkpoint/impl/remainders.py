"""The precision-aware optimizer's main weight is its bf16 weight plus an int16 remainder, counted in steps of fp32."""

from __future__ import annotations

from typing import Any

import torch

from mcompat.errors import UsageError

_HALF = 0x8000  # of the distance between two bf16 values


def _bits(values: torch.Tensor) -> torch.Tensor:
    return values.float().view(torch.int32)


def join(weights: torch.Tensor, remainders: torch.Tensor) -> torch.Tensor:
    return (_bits(weights) + remainders.int()).view(torch.float32)


def rounded(main: torch.Tensor, was_joined: bool) -> torch.Tensor:
    """The bf16 weights of whole main weights. On a tie that optimizer rounds away from zero, and any other to even."""
    return ((_bits(main) + _HALF) & -2 * _HALF).view(torch.float32).bfloat16() if was_joined else main.bfloat16()


def split(main: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """The nearest remainders. Only a tie that was rounded down is not exact: it loses fp32's last bit."""
    distance = _bits(main).long() - _bits(weights)
    # Zeros of either sign are far apart as bits, and below zero lies NaN.
    return distance.where(main.signbit() == weights.signbit(), 0).clamp(-_HALF, _HALF - 1).short()


def beside_loaded_weights(main: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """The remainders for main weights that arrive as floats, which may be remainders that were cast."""
    main = main.to(weights.device)
    if torch.allclose(main, weights.float(), rtol=2**-8, atol=2**-126, equal_nan=True):
        return split(main, weights)
    if torch.equal(main.short().float(), main):
        return main.short()
    raise UsageError(
        "the precision-aware optimizer keeps half of each main weight in the model, whose weights are not those that "
        "were saved with this state; load the model's weights first"
    )


def is_offloading(inner: Any) -> bool:
    return hasattr(inner, "sub_optimizers")


def is_precision_aware(inner: Any) -> bool:
    """Whether the optimizer that Megatron's wraps keeps the main weights itself."""
    return bool(getattr(inner, "master_weights", False))


def keeps_remainders(inner: Any) -> bool:
    return is_precision_aware(inner) and bool(getattr(inner, "store_param_remainders", False))


def keeps_remainders_of(inner: Any, parameter: torch.Tensor) -> bool:
    return keeps_remainders(inner) and parameter.dtype == torch.bfloat16


def shard_of(optimizer: Any, parameter: torch.Tensor) -> torch.Tensor:
    """What the distributed optimizer updates of a parameter. For the precision-aware one, the weights themselves."""
    group, position = optimizer.model_param_group_index_map[parameter]
    shard: torch.Tensor = optimizer.optimizer.param_groups[group]["params"][position]
    return shard.detach()
