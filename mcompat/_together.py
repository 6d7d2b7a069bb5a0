"""Let an error on one rank be raised on all, so that none is left waiting."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from mcompat.errors import UsageError

_UNSHARED = "_mcompat_unshared"


def rank() -> int:
    return int(torch.distributed.get_rank()) if torch.distributed.is_initialized() else 0


def size() -> int:
    return int(torch.distributed.get_world_size()) if torch.distributed.is_initialized() else 1


def from_every_rank(value: Any) -> list[Any]:
    if size() == 1:
        return [value]
    values = [None] * size()
    torch.distributed.all_gather_object(values, value)
    return values


def unshared(error: Exception) -> Exception:
    """Mark an error that `together` lets through: the others know of it, or are inside another collective."""
    setattr(error, _UNSHARED, True)
    return error


@contextmanager
def together(what: str) -> Iterator[None]:
    """All ranks meet at the end of the block. If it failed on one, all raise "cannot `what`: the cause"."""
    failure = None
    try:
        yield
    except Exception as error:
        if hasattr(error, _UNSHARED):
            raise
        failure = error
    own = failure and (str(failure) if isinstance(failure, UsageError) else f"{type(failure).__name__}: {failure}")
    for problem in filter(None, from_every_rank(own)):
        raise unshared(UsageError(f"cannot {what}: {problem}")) from failure
