"""Which format of the distributed optimizer's state the installed release writes when asked for one."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping
from typing import Any

import torch

from mcompat.distcp.optimizers import BUCKETS, FLATTENED, FLATTENED_BUCKETS, GATHERED, METADATA_FORMAT, UNFLATTENED
from mcompat.patches.checkpoint.impl import remainders


def writable(wanted: str) -> str:
    """`wanted`, or the nearest format that the release can write."""
    from megatron.core.dist_checkpointing import ShardedTensor
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    if not hasattr(DistributedOptimizer, "sharded_param_state_fully_reshardable"):
        return FLATTENED if wanted in (UNFLATTENED, BUCKETS, FLATTENED_BUCKETS) else wanted
    if wanted == FLATTENED and not hasattr(ShardedTensor, "from_rank_offsets_flat"):
        return UNFLATTENED
    return BUCKETS if wanted == FLATTENED_BUCKETS else wanted


@functools.cache
def _log_once(wanted: str, used: str) -> None:
    if torch.distributed.get_rank() == 0:
        logging.getLogger("mcompat").warning(
            "this megatron-core cannot write optimizer state as %s; using %s", wanted, used
        )


def _asked_for(arguments: Mapping[str, Any]) -> str:
    return str(arguments.get("sharding_type") or (arguments.get("metadata") or {}).get(METADATA_FORMAT, FLATTENED))


def needs_state(inner: Any, arguments: Mapping[str, Any]) -> bool:
    """Whether `sharded_state_dict` with these arguments fails on an optimizer that has not allocated its state."""
    keeps_main_weights = remainders.is_precision_aware(inner) or remainders.is_offloading(inner)
    return keeps_main_weights or _asked_for(arguments) in (UNFLATTENED, GATHERED)


def choose(arguments: dict[str, Any]) -> None:
    """Change the arguments of `DistributedOptimizer.sharded_state_dict` so that they ask for a writable format."""
    metadata = arguments.get("metadata") or {}
    wanted = _asked_for(arguments)
    used = writable(wanted)
    if used != wanted:
        _log_once(wanted, used)
        if arguments.get("sharding_type"):
            arguments["sharding_type"] = used
        arguments["metadata"] = {**metadata, METADATA_FORMAT: used}
    if used == UNFLATTENED:  # this format alone fails without metadata
        arguments["metadata"] = arguments.get("metadata") or {}


def as_written(content_metadata: dict[str, Any]) -> dict[str, Any]:
    wanted = content_metadata.get(METADATA_FORMAT)
    if wanted is None or writable(wanted) == wanted:
        return content_metadata
    return {**content_metadata, METADATA_FORMAT: writable(wanted)}
