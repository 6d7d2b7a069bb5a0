"""Context parallelism by gathering: each rank keeps its own queries and receives every rank's keys and values."""

from __future__ import annotations

from typing import Any

import torch

from mcompat.engine import refuse
from mcompat.errors import UsageError


def group_of(attention: Any, params: Any = None) -> Any:
    """The group that shares this batch's sequences, or None if this rank holds them whole."""
    group = getattr(params, "cp_group", None)
    stated = getattr(params, "local_cp_size", None)
    if group is None and stated != 1 and "mcompat_cp_group" in vars(attention):
        from megatron.core import parallel_state

        group = attention.mcompat_cp_group or parallel_state.get_context_parallel_group()
        stated = stated or attention.config.context_parallel_size
    ranks = 1 if group is None else group.size()
    if stated not in (None, ranks):
        raise UsageError(f"context parallelism of {stated} was asked for, but the process group has {ranks} ranks")
    if ranks == 1:
        return None
    for owner, name in ((attention.config, "attention_cp_layout"), (params, "cp_partition_mode")):
        if getattr(owner, name, None) not in (None, "zigzag"):
            refuse(f"{name}={getattr(owner, name)!r}", why="the local attention takes only the zigzag layout")
    return group


def check_divisible(size: int, ranks: int, what: str) -> None:
    if ranks > 1 and size % (2 * ranks):
        raise UsageError(
            f"{what} has {size} tokens with its padding, but context parallelism of {ranks} needs a multiple"
            f" of {2 * ranks}"
        )


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Any, group: Any) -> Any:
        ctx.group = group
        gathered = tensor.new_empty((group.size(), *tensor.shape))
        torch.distributed.all_gather(list(gathered), tensor.contiguous(), group=group)
        return gathered

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, None]:
        # Not a reduce-scatter, which gloo lacks on older torch. Sums in fp32, so the ranks' count adds no error.
        total = gradient.to(torch.promote_types(gradient.dtype, torch.float32), copy=True).contiguous()
        torch.distributed.all_reduce(total, group=ctx.group)
        return total[ctx.group.rank()].to(gradient.dtype), None


def gather(key: Any, value: Any, group: Any, rows: Any) -> tuple[Any, Any]:
    """The given rows of all ranks' keys and values, laid end to end in rank order."""
    both = _Gather.apply(torch.cat([key, value], -1), group).flatten(0, 1).index_select(0, rows)
    key, value = both.split([key.shape[-1], value.shape[-1]], -1)
    return key, value
