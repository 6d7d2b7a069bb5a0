"""From 0.20, multi-token prediction cannot be built without TransformerEngine, even from the local spec.

It asks whether a layer is one of the inference layers, which are mocks then, and `isinstance` rejects a mock. No layer
can be one, so the answer is no. It can go when Megatron's test allows for the mocks.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, mentions, package_absent, wrap

TEST = "megatron.core.tensor_parallel.inference_layers:is_inference_column_parallel_linear"


def allow_for_mocks(original: Function) -> Function:
    def is_inference_column_parallel_linear(module: Any) -> Any:
        from megatron.core.tensor_parallel.inference_layers import InferenceColumnParallelLinear

        return isinstance(InferenceColumnParallelLinear, type) and original(module)

    return is_inference_column_parallel_linear


PATCH = Patch(
    id="mtp-without-te",
    symptom="TypeError: isinstance() arg 2 must be a type ... when instantiating MultiTokenPredictionLayer",
    when={"megatron-core": ">=0.20"},
    actions=[wrap(TEST, allow_for_mocks, needed=package_absent("transformer-engine"), confirm=mentions("isinstance"))],
)
