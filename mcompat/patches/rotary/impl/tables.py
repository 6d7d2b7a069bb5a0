"""Ask any release's rotary classes for the whole table, or for one context-parallel rank's share of it."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from mcompat.errors import UsageError


class _Scope(threading.local):
    whole_tables = False
    packed_batch = False
    multimodal_table = False


scope = _Scope()


@contextmanager
def _setting(name: str) -> Iterator[None]:
    before = getattr(scope, name)
    setattr(scope, name, True)
    try:
        yield
    finally:
        setattr(scope, name, before)


def whole_tables() -> AbstractContextManager[None]:
    """Inside, Megatron's own code does not cut a table for context parallelism. Its caches do not know that."""
    return _setting("whole_tables")


def packed_batch() -> AbstractContextManager[None]:
    """Inside, every call of a rotary class means `packed_seq=True`."""
    return _setting("packed_batch")


def multimodal_table() -> AbstractContextManager[None]:
    """Inside, the table that rope gets has a row for each token."""
    return _setting("multimodal_table")


def is_packed(packed_seq_params: Any) -> bool:
    return packed_seq_params is not None and packed_seq_params.qkv_format == "thd"


def read_request(positional: Sequence[Any], packed_seq: bool, cp_group: Any, params: Any) -> tuple[bool, Any]:
    """`packed_seq` and `cp_group`, from whichever spelling the caller used."""
    # Releases order these three differently, but their types tell them apart.
    for value in positional:
        if isinstance(value, int):
            packed_seq = bool(value)
        elif hasattr(value, "qkv_format"):
            params = value
        elif value is not None:
            cp_group = value
    if params is None:
        return packed_seq or scope.packed_batch, cp_group
    if packed_seq and not is_packed(params):
        raise UsageError(f"packed_seq=True contradicts packed_seq_params.qkv_format={params.qkv_format!r}")
    group = getattr(params, "cp_group", None)
    if group is not None and cp_group is not None and group is not cp_group:
        raise UsageError("cp_group and packed_seq_params.cp_group are different groups")
    return is_packed(params), cp_group if group is None else group


def share_of(table: Any, rank: int, ranks: int) -> Any:
    """Megatron cuts a sequence into `2 * ranks` chunks, and gives each rank one from each end."""
    if ranks == 1:
        return table
    if len(table) % (2 * ranks):
        raise UsageError(f"context parallelism of {ranks} needs a multiple of {2 * ranks} positions, not {len(table)}")
    return table.unflatten(0, (2 * ranks, -1))[[rank, 2 * ranks - 1 - rank]].flatten(0, 1)
