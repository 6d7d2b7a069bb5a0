"""A view of a module with some attributes changed, to hand to one importer while everyone else keeps the real one."""

from __future__ import annotations

from types import ModuleType
from typing import Any


class Overlay:
    def __init__(self, module: object, **changed: Any) -> None:
        vars(self).update(changed, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_module"), name)


def is_real_module(value: object) -> bool:
    return isinstance(value, ModuleType)
