"""The action that gives one module the torch backend when it imports `transformer_engine`."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from types import ModuleType

from mcompat.engine import Action, always, around_import, imports
from mcompat.engine.patch import Probe
from mcompat.patches.backend._targets import EXTENSION


def _asks_for_te(module: ModuleType) -> bool:
    return imports("transformer_engine")(module) or imports(EXTENSION)(module)


def serve_imports(module: str, needed: Probe = always, when: Mapping[str, str] | None = None) -> Action:
    def context() -> AbstractContextManager[None]:
        from mcompat.patches.backend.impl.serving import importing

        return importing(module)

    return around_import(module, context, needed=needed, confirm=_asks_for_te, when=when)
