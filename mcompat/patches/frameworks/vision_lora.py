"""verl imports `VLMLoRA` for every job on megatron-bridge, and 0.2 lacks it.

The import succeeds, and any use is refused.
"""

from __future__ import annotations

from mcompat.engine import Patch, add
from mcompat.engine.actions import load
from mcompat.patches.bridges._targets import megatron_bridge

_CLASS = "megatron.bridge.peft.lora:VLMLoRA"

PATCH = Patch(
    id="megatron-bridge-vision-lora-name",
    symptom="ImportError: cannot import name 'VLMLoRA' from 'megatron.bridge.peft.lora'",
    when=megatron_bridge(">=0.2,<0.3"),
    actions=[add(_CLASS, lambda: load("mcompat.patches.utils.impl.stand_ins:VLMLoRA"))],
    refuses=[_CLASS],
)
