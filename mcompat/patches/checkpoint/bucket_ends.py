"""`dp_reshardable` state can be saved and loaded however its buckets end.

A checkpoint leaves out the padding that only divides a bucket among the ranks. Up to 0.19, Megatron includes it if
other padding comes just before, as it may in front of a tied embedding, and torch rejects the save. Up to 0.20, it
asserts on a rank whose share of a bucket is all padding. The patch cuts it where the bucket ends, as 0.21 does.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from mcompat.engine import Function, Patch, mentions, not_, wrap
from mcompat.patches._shadow import attribute


def _buckets(state: dict[Any, Any]) -> Iterator[tuple[int, int, list[Any]]]:
    """The number of each buffer and bucket, and this rank's entries in it."""
    for buffer in (key for key in state if isinstance(key, int)):
        for buckets in state[buffer].values():
            yield from ((buffer, index, entries) for index, entries in enumerate(buckets))


def _without_empty_shares(optimizer: Any, state: dict[Any, Any]) -> dict[Any, Any]:
    like: dict[str, Any] = next((entries[0] for *_, entries in _buckets(state) if entries), {})
    for buffer, index, entries in _buckets(state):
        if not entries:
            size = optimizer.buffers[buffer].buckets[index].grad_data.numel() // optimizer.data_parallel_group.size()
            zeros = {name: value.new_zeros(size) for name, value in like.items() if getattr(value, "ndim", 0)}
            entries.append({**zeros, "gbuf_local_start": 0, "gbuf_local_end": size, "padding": True})
    return state


def _within_the_bucket(padding: dict[str, Any]) -> dict[str, Any]:
    kept = {}
    for name, shard in padding.items():
        if not hasattr(shard, "global_shape"):
            kept[name] = shard
        elif (room := shard.global_shape[0] - shard.global_offset[0]) > 0:
            data = shard.data[:room]
            kept[name] = dataclasses.replace(shard, data=data, local_shape=data.shape)
    return kept


def cut_at_the_end(original: Function) -> Function:
    def sharded_param_state_dp_reshardable(self: Any, *args: Any, **kwargs: Any) -> Any:
        get = self.get_parameter_state_dp_reshardable
        with attribute(self, "get_parameter_state_dp_reshardable", lambda: _without_empty_shares(self, get())):
            state = original(self, *args, **kwargs)
        for *_, entries in _buckets(state):
            if entries[-1]["padding"].unwrap():
                entries[-1] = _within_the_bucket(entries[-1])
        return state

    return sharded_param_state_dp_reshardable


PATCH = Patch(
    id="checkpoint-bucket-ends",
    symptom="AssertionError: empty bucket encountered",
    when={"megatron-core": ">=0.15,<0.21"},
    actions=[
        wrap(
            "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer.sharded_param_state_dp_reshardable",
            cut_at_the_end,
            needed=not_(mentions("_is_trailing_padding_only_shard")),
        )
    ],
)
