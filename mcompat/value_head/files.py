"""Keep a value head in a file of its own, beside a Hugging Face export that has no place for it."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from mcompat.errors import UsageError
from mcompat.value_head.head import ValueHead, chunks_of


def _head(model: Any) -> ValueHead | None:
    modules = (module for chunk in chunks_of(model) for module in chunk.modules())
    return next((module for module in modules if isinstance(module, ValueHead)), None)


def _from_every_rank(value: Any) -> list[Any]:
    if not torch.distributed.is_initialized():
        return [value]
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def _on_holders(model: Any, work: Callable[[ValueHead], None], what: str, first_only: bool) -> None:
    """Run `work` on the ranks that hold the head. An error on one is raised on all, so that none is left waiting."""
    head = _head(model)
    holders = _from_every_rank(head is not None)
    if not any(holders):
        raise UsageError(f"cannot {what}: the model has no value head; call mcompat.attach_value_head first")
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    problem = None
    if head is not None and (not first_only or rank == holders.index(True)):
        try:
            work(head)
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
    for problem_on_a_rank in filter(None, _from_every_rank(problem)):
        raise UsageError(f"cannot {what}: {problem_on_a_rank}")


def save_value_head(model: Any, path: str | os.PathLike[str]) -> None:
    """Write the head as the state dict of a `torch.nn.Linear(hidden_size, 1, bias=False)`. Call on every rank."""
    path = Path(path)

    def write(head: ValueHead) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            # A clone, because the parameter may be a view of DDP's whole buffer.
            torch.save({"weight": head.value_weight.detach().cpu().clone()}, Path(folder, "head"))
            os.replace(Path(folder, "head"), path)

    _on_holders(model, write, f"save the value head to {path}", first_only=True)


def load_value_head(model: Any, path: str | os.PathLike[str]) -> None:
    """Read a file written by `save_value_head`. Call on every rank, before building the optimizer."""

    def read(head: ValueHead) -> None:
        state = torch.load(path, map_location="cpu", weights_only=True)
        shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
        if shapes != (expected := {"weight": tuple(head.value_weight.shape)}):
            raise ValueError(f"expected {expected}, found {shapes!r:.200}")
        with torch.no_grad():
            head.value_weight.copy_(state["weight"])

    _on_holders(model, read, f"load a value head from {path}", first_only=False)
