"""On 0.13 to 0.19, recomputing "layernorm", "moe_act" or "mla_up_proj" raises without TransformerEngine.

The checkpoint takes `fp8=False` to mean FP8, and asks TransformerEngine for its state. Without that package there is
no FP8, so it does not ask. The patch can go when 0.20 is the oldest release.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, package_absent, wrap


def without_fp8(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        self.fp8 = False

    return __init__


PATCH = Patch(
    id="recompute-without-te",
    symptom="NameError: name 'FP8GlobalStateManager' is not defined",
    when={"megatron-core": ">=0.13,<0.20"},
    actions=[
        wrap(
            "megatron.core.tensor_parallel.random:CheckpointWithoutOutput.__init__",
            without_fp8,
            needed=package_absent("transformer-engine"),
        )
    ],
)
