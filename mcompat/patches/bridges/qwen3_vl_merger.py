"""From megatron-bridge 0.4 to 0.6, Qwen3-VL's patch mergers use the tanh approximation of GELU.

transformers and 0.8 use the exact one there, and the approximation only in the tower's layers. So does the patch.
It can go when 0.8 is the oldest release.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, not_, wrap
from mcompat.patches.bridges._qwen3_vl import MEGATRON_BRIDGE_VL
from mcompat.patches.bridges._targets import megatron_bridge

_MERGER = ".".join(MEGATRON_BRIDGE_VL) + ".utils:Qwen3VLVisionPatchMerger"


def use_exact_gelu(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        from torch.nn.functional import gelu

        original(self, *args, **kwargs)
        if getattr(self.activation_func, "keywords", None) == {"approximate": "tanh"}:
            corrected(PATCH.id, "the vision tower's mergers would approximate the GELU that transformers computes")
            self.activation_func = gelu

    return __init__


PATCH = Patch(
    id="megatron-bridge-qwen3-vl-merger",
    symptom="Qwen3-VL's logits for an image differ from transformers' in the third digit",
    when=megatron_bridge(">=0.4,<0.8"),
    kind="correction",
    actions=[wrap(f"{_MERGER}.__init__", use_exact_gelu, needed=not_(mentions("gelu")))],
)
