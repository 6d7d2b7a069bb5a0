"""Weights that depend on their checkpoint names alone, whatever the release, device or parallel layout."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Any

import torch


def shards(state: Any) -> Iterator[Any]:
    """The sharded tensors of a sharded state dict. Each one's `data` is a view of the model's own tensor."""
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

    if isinstance(state, ShardedTensorFactory):
        yield from shards(state.build())
    elif isinstance(state, ShardedTensor):
        yield state
    elif isinstance(state, (dict, list)):
        for value in state.values() if isinstance(state, dict) else state:
            yield from shards(value)


def seed_weights(model: Any, seed: int = 0, scale: float = 0.1) -> Any:
    """Fill every weight with its slice of a random global tensor. Norm weights scatter around one."""
    with torch.no_grad():
        for shard in shards(model.sharded_state_dict()):
            if not shard.data.is_floating_point():
                continue
            generator = torch.Generator().manual_seed(zlib.crc32(shard.key.encode()) + seed)
            whole = scale * torch.randn(shard.global_shape, generator=generator)
            if "norm" in shard.key and shard.key.endswith("weight"):
                whole += 1
            sizes = (1,) * shard.prepend_axis_num + tuple(shard.local_shape)
            part = tuple(slice(start, start + size) for start, size in zip(shard.global_offset, sizes, strict=True))
            shard.data.copy_(whole[part].reshape(shard.data.shape))
    return model
