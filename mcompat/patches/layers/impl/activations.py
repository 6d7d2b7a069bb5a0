"""Activations that frameworks' own layers take from later releases."""

from __future__ import annotations

import torch


def squared_relu(x: torch.Tensor) -> torch.Tensor:
    return x.relu().square()


def quick_gelu(x: torch.Tensor) -> torch.Tensor:
    return (x * 1.702).sigmoid() * x


def fast_gelu(x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.gelu(x, approximate="tanh")
