"""Before 0.4, megatron-bridge's Qwen3-VL unpacks a pair from transformers' vision tower, which in 5 returns an object.

The tower inside a Megatron model now returns the pair again: the merged embeddings and the deepstack features.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, mentions
from mcompat.patches.bridges._qwen3_vl import MEGATRON_BRIDGE_VL, wrap_if_present
from mcompat.patches.bridges._targets import megatron_bridge


def as_pair(tower: Any, inputs: Any, output: Any) -> Any:
    return output if isinstance(output, tuple) else (output.pooler_output, output.deepstack_features)


def hook_the_tower(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.vision_model is not None:
            self.vision_model.register_forward_hook(as_pair)

    return __init__


PATCH = Patch(
    id="megatron-bridge-qwen3-vl-vision-output",
    symptom="ValueError: too many values to unpack (expected 2), in Qwen3VLModel.forward",
    when={**megatron_bridge("<0.4"), "transformers": ">=5"},
    actions=[
        wrap_if_present(MEGATRON_BRIDGE_VL, "model:Qwen3VLModel.__init__", hook_the_tower, mentions("vision_model"))
    ],
)
