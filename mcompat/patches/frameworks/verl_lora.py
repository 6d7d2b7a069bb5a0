"""Names in `megatron.bridge.peft` that verl imports, and that older releases of the bridge lack."""

from __future__ import annotations

from mcompat.engine import Action, Patch, add
from mcompat.engine.actions import load
from mcompat.patches.bridges._targets import megatron_bridge

_PEFT, _STAND_INS = "megatron.bridge.peft", "mcompat.patches.utils.impl.stand_ins"
_VISION, _LOAD = f"{_PEFT}.lora:VLMLoRA", f"{_PEFT}.utils:load_peft_adapter_checkpoint"


def _supply(target: str, source: str) -> Action:
    return add(target, lambda: load(f"{source}:{target.partition(':')[2]}"))


PATCHES = [
    Patch(
        id="megatron-bridge-vision-lora-name",
        symptom="ImportError: cannot import name 'VLMLoRA' from 'megatron.bridge.peft.lora'",
        doc="""verl 0.7.1 imports `VLMLoRA` for every job on megatron-bridge, and 0.2 lacks it. The import succeeds, and
        any use is refused.""",
        when=megatron_bridge(">=0.2,<0.3"),
        actions=[_supply(_VISION, _STAND_INS)],
        refuses=[_VISION],
    ),
    Patch(
        id="megatron-bridge-peft-factory",
        symptom="ImportError: cannot import name 'create_peft' from 'megatron.bridge.peft.utils'",
        doc="""verl 0.9.1 builds its adapters with `create_peft` and `create_peft_hook`, which start in megatron-bridge
        0.5. They are added. `load_peft_adapter_checkpoint`, which serves `adapter_path`, imports and refuses.""",
        when=megatron_bridge(">=0.4,<0.5"),
        actions=[
            _supply(f"{_PEFT}.utils:create_peft", "mcompat.patches.frameworks.impl.adapters"),
            _supply(f"{_PEFT}.utils:create_peft_hook", "mcompat.patches.frameworks.impl.adapters"),
            _supply(_LOAD, _STAND_INS),
        ],
        refuses=[_LOAD],
    ),
]
