"""The process-group helpers of `megatron.core.utils`."""

from __future__ import annotations

from typing import Any

import torch

from mcompat.patches.pipeline.impl.position import parallel_state


def get_tensor_model_parallel_group_if_none(
    tp_group: Any, is_expert: bool = False, check_initialized: bool = True
) -> Any:
    """`tp_group`, or else the default tensor-parallel group. None until the groups exist."""
    state = parallel_state()
    if not torch.distributed.is_initialized():
        return None
    if tp_group is not None or not state.is_initialized():
        return tp_group
    default = state.get_expert_tensor_parallel_group if is_expert else state.get_tensor_model_parallel_group
    return default(check_initialized=check_initialized)


def _is_live(group: Any) -> bool:
    return group is not None and torch.distributed.is_initialized()


def get_pg_rank(group: Any = None) -> int:
    """This process's rank in `group`. No group means a group of one, not the world."""
    return int(group.rank()) if _is_live(group) else 0


def get_pg_size(group: Any = None) -> int:
    """The size of `group`. No group means a group of one, not the world."""
    return int(group.size()) if _is_live(group) else 1


def get_pg_src_rank(group: Any = None) -> int:
    """The global rank of the group's first member."""
    return torch.distributed.get_global_rank(group, 0) if _is_live(group) else 0
