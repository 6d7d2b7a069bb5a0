"""From 0.16 a `TransformerConfig` holds enums for CUDA graphs, and from 0.18 one of them even at its defaults.

Frameworks write the config as JSON with each checkpoint, and convert only the types that they know: verl 0.5 to 0.7
die in every save. `json` now writes these enums by name, which is also how the config's constructor takes them. It does
so only where it would have raised; the enums, and an encoder's own `default`, are unchanged.

It can go when frameworks convert every enum.
"""

from __future__ import annotations

import json
from types import ModuleType
from typing import Any

from mcompat.engine import Function, Journal, Patch, custom
from mcompat.engine.actions import install_wrapper

ENUMS = ("CudaGraphScope", "CudaGraphModule", "InferenceCudaGraphScope")


def known(enums: ModuleType) -> tuple[type, ...]:
    return tuple(vars(enums)[name] for name in ENUMS if name in vars(enums))


def write_by_name(enums: ModuleType, journal: Journal) -> None:
    def make(original: Function) -> Function:
        def default(self: Any, o: Any) -> Any:
            return o._name_ if isinstance(o, known(enums)) else original(self, o)  # type: ignore[attr-defined]

        return default

    install_wrapper(journal, json.JSONEncoder, "default", make)


PATCH = Patch(
    id="config-enums-json",
    symptom="TypeError: Object of type InferenceCudaGraphScope is not JSON serializable",
    when={"megatron-core": ">=0.16"},
    actions=[custom("megatron.core.transformer.enums", write_by_name, needed=lambda enums: bool(known(enums)))],
)
