"""Which format of the distributed optimizer's state the installed release writes when asked for one."""

from __future__ import annotations

import functools
import logging
from typing import Any

import torch

from mcompat.distcp.optimizers import BUCKETS, FLATTENED, FLATTENED_BUCKETS, METADATA_FORMAT, UNFLATTENED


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


def _is_unallocated(inner: Any) -> bool:
    return inner is not None and "bias_correction" in inner.defaults and not any(inner.state.values())


def choose(arguments: dict[str, Any]) -> None:
    """Change the arguments of `DistributedOptimizer.sharded_state_dict` so that they ask for a writable format."""
    metadata = arguments.get("metadata") or {}
    wanted = arguments.get("sharding_type") or metadata.get(METADATA_FORMAT, FLATTENED)
    used = writable(wanted)
    if used != wanted:
        _log_once(wanted, used)
        if arguments.get("sharding_type"):
            arguments["sharding_type"] = used
        arguments["metadata"] = {**metadata, METADATA_FORMAT: used}
    if used == UNFLATTENED:
        # This format alone fails without metadata, and on a fused Adam that has not allocated its moments yet.
        arguments["metadata"] = arguments.get("metadata") or {}
        optimizer = arguments["self"]
        if not arguments.get("is_loading") and optimizer.init_state_fn and _is_unallocated(optimizer.optimizer):
            optimizer.init_state_fn(optimizer.optimizer, optimizer.config)


def as_written(content_metadata: dict[str, Any]) -> dict[str, Any]:
    wanted = content_metadata.get(METADATA_FORMAT)
    if wanted is None or writable(wanted) == wanted:
        return content_metadata
    return {**content_metadata, METADATA_FORMAT: writable(wanted)}
