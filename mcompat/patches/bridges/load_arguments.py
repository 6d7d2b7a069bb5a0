"""In megatron-bridge 0.2.0rc6, `AutoBridge.load_hf_weights` hands the loader its two arguments in the wrong order.

The loader now tells the Megatron model from the checkpoint by type.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, mentions, wrap
from mcompat.patches.bridges._targets import MODEL_BRIDGE, megatron_bridge


def accept_either_order(original: Function) -> Function:
    import torch

    def load_weights_hf_to_megatron(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 2 and isinstance(args[0], (list, torch.nn.Module)):
            args = args[::-1]
        return original(self, *args, **kwargs)

    return load_weights_hf_to_megatron


PATCH = Patch(
    id="megatron-bridge-load-arguments",
    symptom="ValueError: hf_pretrained.state.source is required for weight ordering",
    when=megatron_bridge("<0.3"),
    actions=[
        wrap(
            f"{MODEL_BRIDGE}.load_weights_hf_to_megatron",
            accept_either_order,
            confirm=mentions("build_conversion_tasks"),
        )
    ],
)
