"""The optimizer's step on a GPU, in a few launches and one wait, as with TransformerEngine's kernels."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from mcompat.patches.checkpoint.impl.adam_state import allocate_for_torch


def on_gpu(tensors: Any) -> bool:
    return bool(tensors) and all(type(tensor) is torch.Tensor and tensor.device.type == "cuda" for tensor in tensors)


def l2_norm(tensors: list[Any]) -> Any:
    return torch.stack(torch._foreach_norm(tensors, dtype=torch.float32)).norm().view(1)


def _fits_kernel(group: dict[str, Any]) -> bool:
    chosen = any(group.get(option) for option in ("fused", "foreach", "capturable", "differentiable", "amsgrad"))
    gradients = [parameter.grad for parameter in group["params"]]
    return not chosen and on_gpu(gradients) and all(gradient.dtype == torch.float32 for gradient in gradients)


@contextmanager
def fusing(adam: Any) -> Iterator[None]:
    """Have torch's Adam take its fused kernel. Between steps its counts stay on the host, as checkpoints have them."""
    is_adam = type(adam) in (torch.optim.Adam, torch.optim.AdamW)
    groups = [group for group in adam.param_groups if group["params"]] if is_adam else []
    if not groups or not all(map(_fits_kernel, groups)):
        yield
        return
    allocate_for_torch(adam)
    states = [adam.state[parameter] for group in groups for parameter in group["params"]]
    if not all("step" in state and state["step"].device.type == "cpu" for state in states):
        yield
        return
    counts = [state["step"] for state in states]
    on_device = torch.stack(counts).float().pin_memory().to(groups[0]["params"][0].device, non_blocking=True)
    settings = [group.get("fused") for group in groups]
    try:
        _set(states, "step", on_device.unbind())
        _set(groups, "fused", [True] * len(groups))
        yield
        torch._foreach_add_(counts, 1)
    finally:
        _set(states, "step", counts)
        _set(groups, "fused", settings)


def _set(entries: list[dict[str, Any]], key: str, values: Any) -> None:
    for entry, value in zip(entries, values, strict=True):
        entry[key] = value
