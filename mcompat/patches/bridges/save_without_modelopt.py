"""From 0.6, megatron-bridge imports modelopt in every save, only to ask whether the model is quantized.

Without modelopt it cannot be, and the save is told so. Everything else still finds modelopt absent.

It can go when the bridge guards that import.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from mcompat.engine import Function, Patch, mentions, wrap
from mcompat.patches.bridges._targets import AUTO_BRIDGE, megatron_bridge

_UTILS = "modelopt.torch.quantization.utils"


def answer_for_modelopt(original: Function) -> Function:
    def save_hf_weights(*args: Any, **kwargs: Any) -> Any:
        from importlib.util import find_spec

        if _UTILS in sys.modules or find_spec("modelopt"):
            return original(*args, **kwargs)
        # Python takes a module that it finds under its whole name without importing the packages above it.
        module = sys.modules[_UTILS] = ModuleType(_UTILS)
        vars(module)["is_quantized"] = lambda model: False
        try:
            return original(*args, **kwargs)
        finally:
            del sys.modules[_UTILS]

    return save_hf_weights


PATCH = Patch(
    id="megatron-bridge-save-without-modelopt",
    symptom="ModuleNotFoundError: No module named 'modelopt'",
    when=megatron_bridge(">=0.6"),
    actions=[wrap(f"{AUTO_BRIDGE}.save_hf_weights", answer_for_modelopt, needed=mentions(_UTILS))],
)
