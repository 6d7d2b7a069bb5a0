"""Shift tokens one place to the left without crossing a sequence boundary, also over context-parallel ranks."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from mcompat.engine import Function, refuse, signature_of
from mcompat.errors import UsageError
from mcompat.patches.groups.impl.helpers import get_pg_size

_ARGUMENTS = ("tensor", "shifts", "dims", "cp_group", "packed_seq_params", "return_sum", "cp_layout", "fill_value")


def _sequences(packed: Any, total: int, ranks: int) -> list[tuple[int, int, int]]:
    """Each sequence's start, the end of the tokens that move, and its end, counted over all ranks."""
    if packed is None:
        return [(0, total, total)]
    if packed.cu_seqlens_q is None:
        raise UsageError("roll_tensor() needs packed_seq_params.cu_seqlens_q")
    real = packed.cu_seqlens_q.tolist()
    bounds = real if packed.cu_seqlens_q_padded is None else packed.cu_seqlens_q_padded.tolist()
    if bounds[-1] > total:
        raise UsageError(f"packed_seq_params describes {bounds[-1]} tokens, but roll_tensor() got {total}")
    # As on 0.20: one rank blanks a sequence's padding, and several ranks roll it along.
    return [
        (start, start + real[index + 1] - real[index] if ranks == 1 else end, end)
        for index, (start, end) in enumerate(itertools.pairwise(bounds))
    ]


def _held_by(rank: int, ranks: int, sequences: list[tuple[int, int, int]]) -> torch.Tensor:
    """The positions on one rank: of each sequence's 2 * ranks pieces, the `rank`th from either end."""
    if any((end - start) % (2 * ranks) for start, _, end in sequences):
        raise UsageError(f"roll_tensor() over {ranks} ranks needs sequence lengths that are multiples of {2 * ranks}")
    pieces = [torch.arange(start, end).view(2 * ranks, (end - start) // (2 * ranks)) for start, _, end in sequences]
    return torch.cat([piece[[rank, -1 - rank]].flatten() for piece in pieces])


def _shift(whole: torch.Tensor, sequences: list[tuple[int, int, int]]) -> torch.Tensor:
    shifted = whole.clone()
    for start, used, end in sequences:
        last = max(start, used - 1)
        shifted[start:last] = whole[start + 1 : last + 1]
        shifted[last:end] = 0
    return shifted


def _roll(tensor: torch.Tensor, shifts: int, dims: int, group: Any, packed: Any) -> torch.Tensor:
    if shifts != -1:
        refuse(f"roll_tensor(shifts={shifts}) with these arguments", why="only a shift of -1 has a defined meaning")
    ranks, local = get_pg_size(group), tensor.movedim(dims, 0)
    sequences = _sequences(packed, len(local) * ranks, ranks)
    if ranks == 1:
        return _shift(local, sequences).movedim(0, dims)
    if tensor.requires_grad:
        refuse("roll_tensor() across ranks on a tensor that needs a gradient", since="0.20")
    positions = [_held_by(rank, ranks, sequences).to(tensor.device) for rank in range(ranks)]
    count = len(positions[0])  # whatever follows the last sequence stays as it is
    parts = [local.new_empty(local[:count].shape) for _ in range(ranks)]
    torch.distributed.all_gather(parts, local[:count].contiguous(), group=group)
    whole = torch.cat(parts)[torch.cat(positions).argsort()]
    return torch.cat([_shift(whole, sequences)[positions[group.rank()]], local[count:]]).movedim(0, dims)


def _call(original: Function | None, own: Any, given: dict[str, Any]) -> tuple[Any, Any]:
    tensor, group, packed = given["tensor"], given.get("cp_group"), given.get("packed_seq_params")
    layout, fill = given.get("cp_layout", "zigzag"), given.get("fill_value", 0)
    if tensor is None:
        return None, None
    if layout != "zigzag" and "cp_layout" not in own:
        refuse(f"roll_tensor(cp_layout={layout!r})", since="0.20")
    if fill != 0 and layout == "zigzag":
        # The places to fill are those where a roll of ones leaves a zero.
        rolled, _ = _call(original, own, {**given, "fill_value": 0})
        ones, _ = _call(original, own, {**given, "fill_value": 0, "tensor": torch.ones_like(tensor)})
        rolled = rolled.masked_fill(ones == 0, fill)
    elif (
        original is None
        or (packed is not None and "packed_seq_params" not in own)
        or (get_pg_size(group) > 1 and "cp_group" not in own)
    ):
        rolled = _roll(tensor, given.get("shifts", -1), given.get("dims", -1), group, packed)
    else:
        rolled, total = original(**{name: value for name, value in given.items() if name in own})
        return rolled, total if given.get("return_sum", True) else None
    return rolled, rolled.sum() if given.get("return_sum", True) else None


def _named(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    if unknown := kwargs.keys() - set(_ARGUMENTS[len(args) :]):
        raise TypeError(f"roll_tensor() got unexpected keyword arguments {sorted(unknown)}")
    return {_ARGUMENTS[index]: value for index, value in enumerate(args)} | kwargs


def roll_tensor(tensor: Any, shifts: int = -1, dims: int = -1, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """The rolled tensor and its sum, for a release that has no `roll_tensor`."""
    return _call(None, (), _named((tensor, shifts, dims, *args), kwargs))


def completing(original: Function) -> Function:
    own = signature_of(original).parameters

    def fill_zigzag(*args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("fill_value") or kwargs.get("cp_layout", "zigzag") != "zigzag":
            return original(*args, **kwargs)
        return _call(original, own, _named(args, kwargs))

    def roll_tensor(*args: Any, cp_group: Any = None, packed_seq_params: Any = None, **kwargs: Any) -> Any:
        given = {"cp_group": cp_group, "packed_seq_params": packed_seq_params, **_named(args, kwargs)}
        return _call(original, own, given)

    return fill_zigzag if "fill_value" in own else roll_tensor
