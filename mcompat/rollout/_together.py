"""Let a step fail on some ranks, and raise on all of them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from mcompat._together import from_every_rank
from mcompat.errors import MCompatError, RolloutError, UsageError


class Together:
    """A rank that raised at once would leave the others waiting in their next collective."""

    def __init__(self) -> None:
        if not torch.distributed.is_initialized():
            raise UsageError("mcompat.rollout needs torch.distributed.init_process_group to have been called")
        self.error: Exception | None = None

    @contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error = self.error or error

    def gather(self, value: Any = None) -> list[Any]:
        """Every rank's value, unless an attempt has failed on one of them."""
        error, failure = self.error, None
        if isinstance(error, MCompatError):
            failure = type(error), str(error)
        elif error:
            failure = RolloutError, f"{type(error).__name__}: {error}"
        gathered = from_every_rank((failure, value))
        for rank, (failure, _) in enumerate(gathered):
            if failure:
                kind, message = failure
                raise kind(f"on rank {rank}: {message}" if len(gathered) > 1 else message) from error
        return [value for _, value in gathered]
