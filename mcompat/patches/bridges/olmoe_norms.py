"""OLMoE normalizes its queries and keys over all heads, so megatron-bridge's fails under tensor parallelism.

The ranks now gather them for the norm, and each keeps its own heads. Megatron already sums these norms' gradients.

It can go when the bridge's OLMoE divides these norms.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from mcompat.engine import Function, Patch, mentions, wrap
from mcompat.patches._shadow import attribute
from mcompat.patches.bridges._targets import MODELS, megatron_bridge


def _over_all_heads(norm: Function, group: Any, part: Any) -> Any:
    from megatron.core.tensor_parallel import all_gather_last_dim_from_tensor_parallel_region

    whole = norm(all_gather_last_dim_from_tensor_parallel_region(part, group))
    return whole.chunk(group.size(), -1)[group.rank()].contiguous()


def gather_heads(original: Function) -> Function:
    def get_query_key_value_tensors(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.config.tensor_model_parallel_size == 1:
            return original(self, *args, **kwargs)
        group, queries, keys = self.pg_collection.tp, self.q_layernorm, self.k_layernorm
        with (
            attribute(queries, "forward", partial(_over_all_heads, queries.forward, group)),
            attribute(keys, "forward", partial(_over_all_heads, keys.forward, group)),
        ):
            return original(self, *args, **kwargs)

    return get_query_key_value_tensors


PATCH = Patch(
    id="megatron-bridge-olmoe-norms",
    symptom="RuntimeError: Given normalized_shape=[2048], expected input with shape [*2048], in OLMoESelfAttention",
    when=megatron_bridge(">=0.3"),
    actions=[
        wrap(
            f"{MODELS}.olmoe.olmoe_provider:OLMoESelfAttention.get_query_key_value_tensors",
            gather_heads,
            confirm=mentions("q_layernorm"),
        )
    ],
)
