"""Without TransformerEngine, megatron-bridge's LoRA takes Megatron's mock objects for its classes.

Its flags then say that TransformerEngine is there, and `isinstance` fails on the first layer. Where those names are
not classes, the flags are False, and LoRA adapts Megatron's own layers. It can go when the bridge checks the names.
"""

from __future__ import annotations

from types import ModuleType

from mcompat.engine import Journal, Patch, custom
from mcompat.patches.bridges._targets import MEGATRON_BRIDGE


def holds_mocks(module: ModuleType) -> bool:
    return bool(module.HAVE_TE_COL_LINEAR) and not isinstance(module.TEColumnParallelLinear, type)


def clear_flags(module: ModuleType, journal: Journal) -> None:
    for name in [name for name in vars(module) if name.startswith("HAVE_TE")]:
        journal.set(module, name, False)


PATCH = Patch(
    id="megatron-bridge-lora-without-te",
    symptom="TypeError: isinstance() arg 2 must be a type, a tuple of types, or a union",
    when=MEGATRON_BRIDGE,
    actions=[
        custom(f"megatron.bridge.peft.{module}", clear_flags, needed=holds_mocks)
        for module in ("utils", "module_matcher")
    ],
)
