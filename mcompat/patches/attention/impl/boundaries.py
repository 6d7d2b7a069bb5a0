"""Check a batch's `PackedSeqParams`, and attach the resulting layout to a private copy of them."""

from __future__ import annotations

import copy
from itertools import pairwise
from typing import Any

import torch

from mcompat.engine import refuse
from mcompat.errors import UsageError
from mcompat.patches.attention.impl import context_parallel
from mcompat.patches.attention.impl.layout import Layout, Slot
from mcompat.patches.attention.impl.memo import Memo

_FIELDS = ("cu_seqlens_q", "cu_seqlens_kv", "cu_seqlens_q_padded", "cu_seqlens_kv_padded")
# The copy, and the caller's tensors, which the memo needs alive.
_checked: Memo[tuple[Any, object]] = Memo()


def checked(params: Any, attention: Any, device: Any) -> Any:
    """A copy of `params` whose boundary tensors have an `mcompat_layout`.

    Megatron hands those tensors to its rope function, during recomputation too. So the layout reaches the rope of
    local attention layers, and of no others.
    """
    if hasattr(params.cu_seqlens_q, "mcompat_layout"):
        return params
    if params.qkv_format != "thd":
        refuse(f"packed_seq_params.qkv_format={params.qkv_format!r}", why="the local attention takes only 'thd'")
    given = {name: getattr(params, name) for name in _FIELDS if getattr(params, name) is not None}
    for name in _FIELDS:
        if name in given or not name.endswith("_padded"):
            _check_type(name, given.get(name))
    group = context_parallel.group_of(attention, params)

    def check() -> tuple[Any, object]:
        layout = Layout(_slots(given, 1 if group is None else group.size()), group, device)
        own = copy.copy(params)
        for name in ("max_seqlen_q", "max_seqlen_kv"):
            stated = getattr(params, name)
            if stated is not None and int(stated) < layout.longest:
                raise UsageError(
                    f"packed_seq_params.{name} is {int(stated)}, but a sequence has {layout.longest} tokens"
                )
        for name, tensor in given.items():
            setattr(own, name, tensor.detach())
            getattr(own, name).mcompat_layout = layout
        return own, given

    detail = (tuple(given), id(params.max_seqlen_q), id(params.max_seqlen_kv), group, device)
    return _checked.get(params, tuple(given.values()), detail, attention.layer_number, check)[0]


def _check_type(name: str, value: Any) -> None:
    if not isinstance(value, torch.Tensor):
        found = type(value).__name__
    elif value.dtype not in (torch.int32, torch.int64) or value.dim() != 1 or value.shape[0] < 2:
        found = f"{value.dtype} of shape {tuple(value.shape)}"
    else:
        return
    raise UsageError(f"packed_seq_params.{name} must be a 1-D integer tensor of two or more boundaries, not {found}")


def _read(tensors: dict[str, Any]) -> dict[str, list[int]]:
    """The tensors' values, for one wait on the device."""
    first = tensors["cu_seqlens_q"]
    for name, tensor in tensors.items():
        if len(tensor) != len(first):
            raise UsageError(
                f"packed_seq_params.{name} has {len(tensor)} boundaries, but cu_seqlens_q has {len(first)}"
            )
    return dict(zip(tensors, torch.stack([t.to(first.device) for t in tensors.values()]).tolist(), strict=True))


def _slots(tensors: dict[str, Any], ranks: int) -> list[Slot]:
    bounds = _read(tensors)
    for name, values in bounds.items():
        if values[0] != 0:
            raise UsageError(f"packed_seq_params.{name} must start at 0, not {values[0]}")
        for index, (start, end) in enumerate(pairwise(values)):
            if end < start:
                raise UsageError(f"packed_seq_params.{name} falls from {start} to {end} at sequence {index}")
    real = bounds["cu_seqlens_q"]
    padded = bounds.get("cu_seqlens_q_padded", real)
    if real != bounds["cu_seqlens_kv"] or padded != bounds.get("cu_seqlens_kv_padded", real):
        refuse("cu_seqlens_kv different from cu_seqlens_q", why="packed local attention is self-attention only")
    if padded[-1] == 0:
        raise UsageError("packed_seq_params.cu_seqlens_q holds no tokens")
    slots = [Slot(c, b - a, d - c) for (a, b), (c, d) in zip(pairwise(real), pairwise(padded), strict=True)]
    for index, slot in enumerate(slots):
        if slot.length > slot.size:
            raise UsageError(
                f"sequence {index} has {slot.length} tokens, but cu_seqlens_q_padded leaves it room for {slot.size}"
            )
        context_parallel.check_divisible(slot.size, ranks, f"sequence {index}")
    return slots


def check_tokens(layout: Layout, tokens: int, rows: int = 1) -> None:
    if rows != 1:
        raise UsageError(f"a packed batch is one row of tokens, but this batch has {rows} rows")
    if tokens != layout.tokens:
        share = f", or {layout.tokens} for each context-parallel rank" if layout.ranks > 1 else ""
        raise UsageError(
            f"packed_seq_params.cu_seqlens_q ends at {layout.total} tokens{share}, but the batch has {tokens}."
            " Count padding in cu_seqlens_q_padded, or as a sequence of its own"
        )
