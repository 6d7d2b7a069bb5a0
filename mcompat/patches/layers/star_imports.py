"""`from megatron.core.transformer.attention import *` brings the names on 0.11 that it brings from 0.12.

Frameworks that subclass the attention or the block take their annotations and helpers from such an import. verl 0.4
to 0.7 do it for Qwen2.5-VL, and verl 0.5 imports that code for every model. The names that are themselves missing
from 0.11 come from the patches that supply them, and are left out if those are turned off.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from mcompat.engine import Action, Journal, Patch, custom
from mcompat.engine.actions import load

_BOTH = {
    "BaseInferenceContext": "megatron.core.inference.contexts",
    "deprecate_inference_params": "megatron.core.utils",
}
# For each module, the names that it lacks and the modules that have them.
HOMES = {
    "megatron.core.transformer.attention": {
        **_BOTH,
        "Optional": "typing",
        "PackedSeqParams": "megatron.core.packed_seq_params",
    },
    "megatron.core.transformer.transformer_block": {
        **_BOTH,
        "Fp8Recipe": "megatron.core.enums",
        "WrappedTensor": "megatron.core.utils",
        "get_fp8_context": "megatron.core.fp8_utils",
    },
}


def export(path: str, homes: Mapping[str, str]) -> Action:
    def install(module: ModuleType, journal: Journal) -> None:
        fallback = vars(module).get("__getattr__")

        # A star import asks for `__all__` when it runs, so nothing is imported from inside Megatron's own import.
        def __getattr__(name: str) -> Any:
            if name == "__all__":
                public = [known for known in vars(module) if not known.startswith("_")]
                return [*public, *(extra for extra in homes if hasattr(module, extra))]
            if name in homes:
                with contextlib.suppress(ImportError, AttributeError):
                    return load(f"{homes[name]}:{name}")
            if fallback is None:
                raise AttributeError(f"module {path!r} has no attribute {name!r}")
            return fallback(name)

        __getattr__.__module__, __getattr__.__qualname__ = path, "__getattr__"
        journal.set(module, "__getattr__", __getattr__)

    return custom(path, install, needed=lambda module: not homes.keys() <= vars(module).keys())


PATCH = Patch(
    id="star-import-names",
    symptom="NameError: name 'Optional' is not defined",
    when={"megatron-core": ">=0.11,<0.12"},
    actions=[export(path, homes) for path, homes in HOMES.items()],
    covers=[f"{path}:{name}" for path, homes in HOMES.items() for name in homes],
)
