"""On 0.11 and 0.12, a tied embedding may start inside the padding of the gradient bucket before its own.

With pipeline stages and the distributed optimizer, that happens unless the earlier bucket's size is a multiple of 128.
The patch ends that bucket in time, which gives the layout of 0.13. Layouts that worked stay. It can go with 0.12.
"""

from __future__ import annotations

import math
from typing import Any

from mcompat.engine import Function, Patch, mentions, signature_of, wrap

_ALIGNMENT = 64  # of a parameter's start


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class _BucketSize:
    """Megatron compares what a bucket holds with this after each parameter, from the last parameter to the first."""

    def __init__(self, size: int | None, parameters: list[Any], ranks: int, divisor: int) -> None:
        self._size, self._upcoming, self._ranks, self._divisor = size, parameters[:-1], ranks, divisor
        self.ended_before: list[Any] = []

    def __le__(self, filled: int) -> bool:
        following = self._upcoming.pop() if self._upcoming else None
        if self._size is not None and filled >= self._size:
            return True
        start = _aligned(filled)
        if getattr(following, "shared_embedding", False) and start % self._divisor and not start % self._ranks:
            self.ended_before.append(following)
            return True
        return False


def end_bucket_in_time(original: Function) -> Function:
    signature = signature_of(original)

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        call = signature.bind(self, *args, **kwargs)
        config, parameters = call.arguments["ddp_config"], list(call.arguments["params"])
        if not (config.use_distributed_optimizer and any(getattr(p, "shared_embedding", False) for p in parameters)):
            original(self, *args, **kwargs)
            return
        ranks = call.arguments["data_parallel_group"].size()
        divisor = math.lcm(ranks, 2**16 if getattr(config, "pad_buckets_for_high_nccl_busbw", False) else 128)
        size = call.arguments["bucket_size"] = _BucketSize(call.arguments["bucket_size"], parameters, ranks, divisor)
        original(*call.args, **call.kwargs)
        for embedding in size.ended_before:  # 0.13 counts up to the aligned start, and some checkpoints record that
            bucket = self.buckets[self.param_index_map[embedding][2] - 1]
            self.numel_unpadded += _aligned(bucket.numel_unpadded) - bucket.numel_unpadded
            bucket.numel_unpadded = _aligned(bucket.numel_unpadded)

    return __init__


PATCH = Patch(
    id="tied-embedding-bucket",
    symptom="AssertionError: Param should not be in param_gbuf_map; each param only belongs to a single bucket",
    when={"megatron-core": ">=0.11,<0.13"},
    actions=[
        wrap(
            "megatron.core.distributed.param_and_grad_buffer:_ParamAndGradBuffer.__init__",
            end_bucket_in_time,
            needed=mentions("shared_embedding"),
        )
    ],
)
