"""Keep a value head in a file of its own, beside a Hugging Face export that has no place for it."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from mcompat._together import from_every_rank, rank, together
from mcompat.errors import UsageError
from mcompat.value_head.head import ValueHead, head_of


def _on_holders(model: Any, work: Callable[[ValueHead], None], what: str, first_only: bool) -> None:
    """Run `work` on the ranks that hold the head."""
    head = head_of(model)
    holders = from_every_rank(head is not None)
    if not any(holders):
        raise UsageError(f"cannot {what}: the model has no value head; call mcompat.attach_value_head first")
    with together(what):
        if head is not None and (not first_only or rank() == holders.index(True)):
            work(head)


def save_value_head(model: Any, path: str | os.PathLike[str]) -> None:
    """Write the state dict of a `torch.nn.Linear(hidden_size, 1)`, with a bias or not. Call on every rank."""
    path = Path(path)

    def write(head: ValueHead) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            # A clone, because the parameter may be a view of DDP's whole buffer.
            state = {name.removeprefix("value_"): p.detach().cpu().clone() for name, p in head.named_parameters()}
            torch.save(state, Path(folder, "head"))
            os.replace(Path(folder, "head"), path)

    _on_holders(model, write, f"save the value head to {path}", first_only=True)


def load_value_head(model: Any, path: str | os.PathLike[str]) -> None:
    """Read a file written by `save_value_head`. Call on every rank, before building the optimizer."""

    def read(head: ValueHead) -> None:
        state = torch.load(path, map_location="cpu", weights_only=True)
        bias = state.pop("bias", torch.zeros(1))
        shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
        if shapes != (expected := {"weight": tuple(head.value_weight.shape)}):
            raise ValueError(f"expected {expected}, found {shapes!r:.200}")
        if obstacle := head.obstacle(state["weight"], bias):
            raise UsageError(obstacle)
        head.assign(state["weight"], bias)

    _on_holders(model, read, f"load a value head from {path}", first_only=False)
