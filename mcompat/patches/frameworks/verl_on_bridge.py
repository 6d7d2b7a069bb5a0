"""Names and keywords that verl uses, and that older releases of megatron-bridge lack."""

from __future__ import annotations

from typing import Any

from mcompat.engine import Action, Function, Patch, add, lacks_parameter, refuse, wrap
from mcompat.engine.actions import load
from mcompat.patches.bridges._targets import megatron_bridge
from mcompat.versions.table import MEGATRON_BRIDGE

_PEFT, _STAND_INS = "megatron.bridge.peft", "mcompat.patches.utils.impl.stand_ins"
_VISION, _LOAD = f"{_PEFT}.lora:VLMLoRA", f"{_PEFT}.utils:load_peft_adapter_checkpoint"
_WEIGHTS = "megatron.bridge.models.conversion.auto_bridge:AutoBridge.load_hf_weights"


def _supply(target: str, source: str) -> Action:
    return add(target, lambda: load(f"{source}:{target.partition(':')[2]}"))


def accept_no_mismatch(original: Function) -> Function:
    def load_hf_weights(*args: Any, allowed_mismatched_params: Any = None, **kwargs: Any) -> Any:
        if allowed_mismatched_params:
            refuse("load_hf_weights(allowed_mismatched_params=...)", since="0.3", package=MEGATRON_BRIDGE)
        return original(*args, **kwargs)

    return load_hf_weights


PATCHES = [
    Patch(
        id="megatron-bridge-verl-names",
        symptom="ImportError: cannot import name 'VLMLoRA' from 'megatron.bridge.peft.lora'",
        doc="""verl 0.7.1 imports `VLMLoRA` and passes `allowed_mismatched_params` in every job on megatron-bridge, and
        0.2 has neither. The import succeeds and an empty list is accepted. A use of either, as by verl's critic, is
        refused.""",
        when=megatron_bridge(">=0.2,<0.3"),
        actions=[
            _supply(_VISION, _STAND_INS),
            wrap(_WEIGHTS, accept_no_mismatch, needed=lacks_parameter("allowed_mismatched_params")),
        ],
        refuses=[_VISION, f"{_WEIGHTS}(allowed_mismatched_params)"],
    ),
    Patch(
        id="megatron-bridge-peft-factory",
        symptom="ImportError: cannot import name 'create_peft' from 'megatron.bridge.peft.utils'",
        doc="""verl 0.9.1 builds its adapters with `create_peft` and `create_peft_hook`, which start in megatron-bridge
        0.5. They are added, and refuse `normalize_moe_lora=True` and `share_expert_adapters=False`.
        `load_peft_adapter_checkpoint`, which serves `adapter_path`, imports and refuses.""",
        when=megatron_bridge(">=0.4,<0.5"),
        actions=[
            _supply(f"{_PEFT}.utils:create_peft", "mcompat.patches.frameworks.impl.adapters"),
            _supply(f"{_PEFT}.utils:create_peft_hook", "mcompat.patches.frameworks.impl.adapters"),
            _supply(_LOAD, _STAND_INS),
        ],
        refuses=[_LOAD],
    ),
]
