"""The action that gives one module the torch backend when it imports `transformer_engine`."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager

from mcompat.engine import Action, always, around_import, imports
from mcompat.engine.patch import Probe


def serve_imports(module: str, needed: Probe = always, when: Mapping[str, str] | None = None) -> Action:
    def context() -> AbstractContextManager[None]:
        from mcompat.patches.backend.impl.serving import importing

        return importing(module)

    return around_import(module, context, needed=needed, confirm=imports("transformer_engine"), when=when)
