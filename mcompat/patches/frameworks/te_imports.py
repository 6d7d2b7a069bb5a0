"""mcore-bridge, which ms-swift builds its models with, imports `transformer_engine` itself.

Where the torch backend is on, its modules get the backend under that name. It can go when mcore-bridge guards
these imports.
"""

from __future__ import annotations

import importlib
from types import ModuleType

from mcompat.engine import Patch
from mcompat.patches.backend._targets import EXTENSION
from mcompat.patches.backend.imports import serve_imports

_MODULES = (
    *("patcher", "tuners.lora", "model.gpts.deepseek_v4", "model.mm_gpts.deepseek_v41"),
    *(f"model.modules.{name}" for name in ("compressor", "dsa_indexer", "gated_delta_net", "mtp_layer")),
)


def backend_is_on(empty: ModuleType) -> bool:
    return type(importlib.import_module(EXTENSION)) is not ModuleType


PATCH = Patch(
    id="mcore-bridge-torch-backend",
    symptom="ModuleNotFoundError: No module named 'transformer_engine'",
    when={"mcore-bridge": ">=1", "megatron-core": ">=0.13"},
    actions=[serve_imports(f"mcore_bridge.{module}", needed=backend_is_on) for module in _MODULES],
)
