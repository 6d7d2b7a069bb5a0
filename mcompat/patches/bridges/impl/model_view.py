"""Show mbridge a model with some parameters renamed or left out. No tensor is copied."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any


def unwrap(model: Any) -> Any:
    from mbridge.core.util import unwrap_model

    return unwrap_model(model)


class ModelView:
    def __init__(self, model: Any, changes: Mapping[str, str | None]) -> None:
        self._inner = unwrap(model)
        self._changes = changes
        # mbridge asks for the state dict once for each parameter.
        self._state = dict(self._changed(model.state_dict().items()))

    def _changed(self, tensors: Any) -> Iterator[tuple[str, Any]]:
        for name, tensor in tensors:
            if (shown := self._changes.get(name, name)) is not None:
                yield shown, tensor

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def named_parameters(self) -> Iterator[tuple[str, Any]]:
        return self._changed(self._inner.named_parameters())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


def view(model: Any, changes: Mapping[str, str | None]) -> Any:
    """`changes` maps a name to its new name, or to None to hide the parameter."""
    return ModelView(model, changes) if changes else model
