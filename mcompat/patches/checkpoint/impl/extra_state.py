"""A module's `_extra_state`. Which modules have one varies with the release and the layers, and most are empty."""

from __future__ import annotations

import functools
import itertools
import string
from typing import Any

import torch

from mcompat.distcp import extra_state
from mcompat.distcp.extra_state import SUFFIX
from mcompat.distcp.stored import Checkpoint
from mcompat.engine import warn_once


def is_blank(data: Any) -> bool:
    return data is None or (isinstance(data, torch.Tensor) and not data.numel())


def _pickle_in(data: Any) -> bytes:
    return data.cpu().numpy().tobytes() if isinstance(data, torch.Tensor) and data.dtype == torch.uint8 else b""


def _announce_drop(what: str) -> None:
    warn_once(f"{what}, for which these layers have no place. They are dropped.")


def drop(data: Any) -> None:
    """For a layer that keeps no extra state to call with what it is given."""
    if extra_state.FP8_SCALES in _pickle_in(data):
        _announce_drop("The loaded state holds FP8 scales")


def _is_asked_for(entry: Any) -> bool:
    return hasattr(entry, "unique_key") and entry.key.endswith(SUFFIX)


def _is_cut_otherwise(data: Any, name: str, asked: dict[Any, Any]) -> bool:
    """Whether these scales were saved for another number of local experts, whose names differ in a last number."""
    content, stem = _pickle_in(data), name.rstrip(string.digits)
    if extra_state.CUT.encode() not in content:
        return False
    count = next(index for index in itertools.count(1) if f"{stem}{index}" not in asked)
    return extra_state.cut_in(count).encode() not in content


def _layer_of(key: str) -> str:
    """The prefix of the module that holds the owner of this weight or state."""
    return key.rsplit(".", 2)[0]


class ExtraStates:
    def __init__(self, checkpoint: Checkpoint, request: Any) -> None:
        from megatron.core.dist_checkpointing.dict_utils import nested_values

        self._checkpoint, self._request = checkpoint, request
        self._entries = [entry for entry in nested_values(request) if hasattr(entry, "key")]
        self._asked = {entry.key for entry in self._entries}

    @functools.cached_property
    def _stored(self) -> dict[str, str]:
        return extra_state.stored(self._checkpoint)

    def _holds_nothing(self, key: str) -> bool:
        return key not in self._stored or extra_state.is_empty(self._checkpoint.objects[self._stored[key]])

    def is_needless(self, key: str) -> bool:
        """Whether the checkpoint's entry is empty, and this rank does not ask for it."""
        return key in self._stored and key not in self._asked and self._holds_nothing(key)

    def supplied(self, entry: Any) -> Any:
        """A request's entry, or the module's own state in its place if the checkpoint has nothing for it."""
        from megatron.core.dist_checkpointing import LocalNonpersistentObject

        is_absent = _is_asked_for(entry) and entry.unique_key not in self._checkpoint.keys
        # Layers without FP8 leave no scales, and TransformerEngine then keeps those that it has.
        can_stay = is_absent and (is_blank(entry.data) or extra_state.FP8_SETTINGS in _pickle_in(entry.data))
        if can_stay and self._holds_nothing(entry.key):
            return LocalNonpersistentObject(entry.data)
        return entry

    def respell(self, loaded: Any) -> None:
        """Give each module emptiness as it spells that itself: None, or a tensor without elements.

        It also keeps its own state in the place of scales that would reach the wrong tensors.
        """

        def visit(asked: Any, got: Any) -> None:
            if isinstance(asked, dict) and isinstance(got, dict):
                for name in asked.keys() & got.keys():
                    if _is_asked_for(asked[name]) and is_blank(asked[name].data) and is_blank(got[name]):
                        got[name] = asked[name].data
                    elif _is_asked_for(asked[name]) and _is_cut_otherwise(got[name], str(name), asked):
                        _announce_drop(f"{self._checkpoint.folder} holds FP8 scales of another number of local experts")
                        got[name] = asked[name].data
                    visit(asked[name], got[name])

        visit(self._request, loaded)

    def announce_dropped_scales(self) -> None:
        layers = {_layer_of(key) for key in self._asked}
        kept = {entry.key for entry in self._entries if _is_asked_for(entry) and entry.data is not None}
        for key, first in self._stored.items():
            is_dropped = key not in kept and _layer_of(key) in layers
            if is_dropped and extra_state.FP8_SCALES in self._checkpoint.objects[first].read():
                _announce_drop(f"{self._checkpoint.folder} holds FP8 scales, such as {key}")
                return
