"""Give gloo to code that asks for NCCL."""

from __future__ import annotations

import inspect
from typing import Any

import torch.distributed
from torch.distributed import distributed_c10d

from mcompat.engine import Function, Journal
from mcompat.engine.actions import install_wrapper


def _use_gloo(original: Function) -> Function:
    signature = inspect.signature(original)

    def make_group(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        backend = call.arguments.get("backend")
        if backend is None or "nccl" in str(backend).lower() or "cuda" in str(backend).lower():
            call.arguments["backend"] = "gloo"
            call.arguments.pop("pg_options", None)
        call.arguments.pop("device_id", None)
        return original(*call.args, **call.kwargs)

    return make_group


def _ignore_device_ids(original: Function) -> Function:
    def barrier(*args: Any, **kwargs: Any) -> Any:
        kwargs.pop("device_ids", None)
        return original(*args[:2], **kwargs)

    return barrier


def _scatter_dense(original: Function) -> Function:
    """A copy to a GPU would have made the parts contiguous, and gloo ignores their strides."""

    def scatter(tensor: Any, scatter_list: Any = None, *args: Any, **kwargs: Any) -> Any:
        return original(tensor, scatter_list and [part.contiguous() for part in scatter_list], *args, **kwargs)

    return scatter


def _reduce_each_part(original: Function) -> Function:
    """On an older torch, such as 2.6, gloo cannot reduce and scatter a list."""

    def reduce_scatter(
        output: Any,
        input_list: Any,
        op: Any = torch.distributed.ReduceOp.SUM,
        group: Any = None,
        async_op: bool = False,
    ) -> Any:
        try:
            return original(output, input_list, op, group, async_op)
        except RuntimeError as error:
            if async_op or "does not support reduce_scatter" not in str(error):
                raise
        for rank, part in enumerate(input_list):
            total = part.detach().clone(memory_format=torch.contiguous_format)
            torch.distributed.all_reduce(total, op, group)
            if rank == torch.distributed.get_rank(group):
                output.detach().copy_(total.view(output.shape))
        return None

    return reduce_scatter


def _gather_uneven_parts(original: Function) -> Function:
    """NCCL gathers parts of different sizes, as experts with a tensor-parallel size need. gloo does not."""

    def all_gather(tensor_list: Any, tensor: Any, group: Any = None, async_op: bool = False) -> Any:
        if async_op or all(part.shape == tensor.shape for part in tensor_list):
            return original(tensor_list, tensor, group, async_op)
        ranks = torch.distributed.get_process_group_ranks(group or torch.distributed.group.WORLD)
        for rank, part in zip(ranks, tensor_list, strict=True):
            sent = (tensor if rank == torch.distributed.get_rank() else part).detach().contiguous()
            torch.distributed.broadcast(sent, rank, group)
            part.detach().copy_(sent.view(part.shape))
        return None

    return all_gather


_WRAPPERS = {
    "all_gather": _gather_uneven_parts,
    "init_process_group": _use_gloo,
    "new_group": _use_gloo,
    "barrier": _ignore_device_ids,
    "scatter": _scatter_dense,
    "reduce_scatter": _reduce_each_part,
}


def install(journal: Journal) -> None:
    for name, make in _WRAPPERS.items():
        install_wrapper(journal, distributed_c10d, name, make)
        journal.set(torch.distributed, name, getattr(distributed_c10d, name))
