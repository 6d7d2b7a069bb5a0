"""Read a device tensor once for a batch, not once in every layer: each read waits for the device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch.utils.weak import WeakIdKeyDictionary

Value = TypeVar("Value")


@dataclass
class _Entry(Generic[Value]):
    stamp: object
    value: Value
    layer: int


class Memo(Generic[Value]):
    """One value for each owner, kept while the owner lives and the tensors it was made from stay as they were."""

    def __init__(self) -> None:
        self._entries = WeakIdKeyDictionary()

    @torch.compiler.disable
    def get(self, owner: Any, tensors: Sequence[Any], detail: object, layer: int, make: Callable[[], Value]) -> Value:
        """The caller keeps the tensors' memory alive, through `owner` or the value, so an address names one tensor."""
        # torch counts no writes to inference tensors, so those are read again whenever a new pass begins.
        versions = [None if tensor.is_inference() else tensor._version for tensor in tensors]
        places = [(tensor.data_ptr(), tensor.shape, tensor.stride()) for tensor in tensors]
        stamp = (versions, places, detail, torch.is_inference_mode_enabled())
        entry: _Entry[Value] | None = self._entries.get(owner)
        if entry is None or entry.stamp != stamp or (None in versions and layer <= entry.layer):
            entry = self._entries[owner] = _Entry(stamp, make(), layer)
        entry.layer = layer
        return entry.value
