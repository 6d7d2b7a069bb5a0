"""On 0.16, `attention_output_gate` raises when there are fewer key-value heads than tensor-parallel ranks.

Each rank keeps its own query heads of the group, but the gates of all of them. It keeps the matching gates, as on
0.17. The patch can go when that is the oldest release.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, has_parameter, wrap


def keep_own_gates(original: Function) -> Function:
    def get_query_key_value_tensors(self: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = original(self, *args, **kwargs)
        if len(tensors) != 4 or (parts := tensors[3].shape[2] // tensors[0].shape[2]) == 1:
            return tensors
        from megatron.core.parallel_state import get_tensor_model_parallel_rank

        return *tensors[:3], tensors[3].chunk(parts, 2)[get_tensor_model_parallel_rank() % parts]

    return get_query_key_value_tensors


PATCH = Patch(
    id="output-gate-few-kv-heads",
    symptom="RuntimeError: shape '[16, 1, 16]' is invalid for input of size 512, in _apply_output_gate",
    when={"megatron-core": ">=0.16,<0.17"},
    actions=[
        wrap(
            "megatron.core.transformer.attention:SelfAttention.get_query_key_value_tensors",
            keep_own_gates,
            needed=has_parameter("output_gate"),
        )
    ],
)
