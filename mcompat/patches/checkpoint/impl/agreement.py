"""An error on one rank becomes an error on all, so that none waits for it or goes on without it."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.checkpoint import CheckpointException

from mcompat.errors import MCompatError


def gathered(value: Any, group: Any = None) -> list[Any]:
    size = torch.distributed.get_world_size(group) if torch.distributed.is_initialized() else 1
    values = [value] * size
    if size > 1:
        torch.distributed.all_gather_object(values, value, group)
    return values


def as_torch_would_raise(message: str) -> BaseException:
    """Programs catch this class when a key is missing."""
    error: BaseException = CheckpointException(message, {0: (KeyError(message), traceback.StackSummary())})
    return error


@dataclass
class Ranks:
    """Those that are in one call of `load`."""

    are_together: bool
    group: Any = None

    def report(self, error: BaseException | None) -> None:
        """Every rank calls this. One without an error of its own raises the first of the others'."""
        if not self.are_together:
            return
        kind = type(error) if isinstance(error, (MCompatError, CheckpointException)) else MCompatError
        outcomes = gathered(error and (kind, f"on rank {torch.distributed.get_rank()}: {error}"), self.group)
        if error is None and (failure := next(filter(None, outcomes), None)):
            kind, message = failure
            raise as_torch_would_raise(message) if kind is CheckpointException else kind(message)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except (Exception, CheckpointException) as error:
            self.report(error)
            raise
        self.report(None)
