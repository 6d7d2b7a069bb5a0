"""Names that this folder's patches share, and the action by which other subjects serve a framework's module."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager

from mcompat.engine import Action, always, around_import
from mcompat.engine.patch import Probe

EXTENSION = "megatron.core.extensions.transformer_engine"
SPECS = "megatron.core.models.gpt.gpt_layer_specs"


def serve_imports(module: str, needed: Probe = always, when: Mapping[str, str] | None = None) -> Action:
    """Give this one module the torch backend when it imports `transformer_engine`."""

    def context() -> AbstractContextManager[None]:
        from mcompat.patches.backend.impl.serving import importing

        return importing(module)

    return around_import(module, context, needed=needed, when=when)
