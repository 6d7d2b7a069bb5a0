"""Megatron's local attention runs under context parallelism, and gives the results of one rank.

Each rank keeps its own queries and gathers all keys and values, whatever `cp_comm_type` says. Batches are shared
out as for TransformerEngine: every sequence in `2 * ranks` chunks, one from each end for each rank. Packed batches
also need `packed-attention`.

Refused by name: `window_size`, `attention_bias`, `softmax_type`, `attn_logit_softcapping`, a KV cache, CUDA
graph capture, and any layout but zigzag.

It can go when `DotProductAttention` accepts `context_parallel_size > 1`.
"""

from __future__ import annotations

import copy
from typing import Any

from mcompat.engine import Function, Patch, mentions, wrap
from mcompat.patches.attention._shared import CORE_ATTENTION, Argument


def accept_ranks(original: Function) -> Function:
    groups, old_groups = Argument(original, "pg_collection"), Argument(original, "model_comm_pgs")
    configuration = Argument(original, "config")

    def __init__(*args: Any, **kwargs: Any) -> None:
        self, config = args[0], configuration.get(args, kwargs)
        if config is None or config.context_parallel_size == 1:
            original(*args, **kwargs)
            return
        one_rank = copy.copy(config)
        one_rank.context_parallel_size = 1
        args = configuration.set(args, kwargs, one_rank)
        original(*args, **kwargs)
        self.config = config
        # None means the global group. A layer built with the size hidden from it gets no group, and is left alone.
        self.mcompat_cp_group = getattr(groups.get(args, kwargs) or old_groups.get(args, kwargs), "cp", None)

    return __init__


def gather_keys(original: Function) -> Function:
    def forward(
        self: Any,
        query: Any,
        key: Any,
        value: Any,
        attention_mask: Any,
        attn_mask_type: Any = None,
        attention_bias: Any = None,
        packed_seq_params: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        inputs = (self, query, key, value, attention_mask)
        if "mcompat_cp_group" not in self.__dict__ or packed_seq_params is not None:
            return original(*inputs, attn_mask_type, attention_bias, packed_seq_params, *args, **kwargs)
        from mcompat.patches.attention.impl.attention import unpacked

        return unpacked(*inputs, attention_bias, *args, **kwargs)

    return forward


PATCH = Patch(
    id="context-parallel-attention",
    symptom="AssertionError: Context parallelism is only supported by TEDotProductAttention!",
    when={"megatron-core": ">=0.11"},
    actions=[
        wrap(
            f"{CORE_ATTENTION}.__init__",
            accept_ranks,
            confirm=mentions("Context parallelism is only supported by TEDotProductAttention!"),
        ),
        wrap(f"{CORE_ATTENTION}.forward", gather_keys, confirm=mentions("scale_mask_softmax")),
    ],
)
