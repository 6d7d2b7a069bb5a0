"""On 0.12, every step of the distributed optimizer quantises its FP8 parameters, even when it has none.

Without TransformerEngine that call raises. The patch skips it for an empty list, so real FP8 parameters still get
Megatron's error.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, has_parameter, wrap


def skip_if_empty(original: Function) -> Function:
    def quantize_param_shard(model_params: Any, *args: Any, **kwargs: Any) -> None:
        if len(model_params):
            original(model_params, *args, **kwargs)

    return quantize_param_shard


PATCH = Patch(
    id="distributed-optimizer-without-te",
    symptom="RuntimeError: Invalid Transformer Engine version for FP8 distributed optimizer",
    when={"megatron-core": ">=0.12,<0.13"},
    actions=[wrap("megatron.core.fp8_utils:quantize_param_shard", skip_if_empty, needed=has_parameter("model_params"))],
)
