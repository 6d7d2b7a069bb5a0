"""Cut the FP8 state of grouped experts into pieces as 0.13 and later do, and join them."""

from __future__ import annotations

import pickle
from typing import Any

import torch

from mcompat.distcp.extra_state import cut_in
from mcompat.engine import Function, Journal
from mcompat.engine.actions import install_wrapper
from mcompat.patches.checkpoint.impl.extra_state import is_blank
from mcompat.versions import matches

_TENSORS = ("scale_fwd", "amax_history_fwd", "scale_bwd", "amax_history_bwd")
_SETTINGS = "extra_fp8_variables"

State = dict[str, Any]


def _with(state: State, experts: int, tensors: State) -> State:
    return {**state, **tensors, _SETTINGS: {**state[_SETTINGS], "num_gemms": experts}}


def cut(state: State, experts: int) -> list[State]:
    held = [name for name in _TENSORS if name in state]
    return [_with(state, 1, {name: state[name][..., at::experts].clone() for name in held}) for at in range(experts)]


def join(pieces: list[State]) -> State:
    held = [name for name in _TENSORS if name in pieces[0]]
    tensors = {name: torch.stack([piece[name] for piece in pieces], -1).flatten(-2) for name in held}
    return _with(pieces[0], len(pieces), tensors)


def _encode_as_bytes(self: Any, state: State) -> Any:
    return torch.frombuffer(bytearray(pickle.dumps(state)), dtype=torch.uint8)


def _cut_in_0_11(self: Any, data: Any) -> list[Any]:
    state = self._decode_extra_state(data)
    if state is None:
        return [data] * self.num_gemms
    return [self._encode_extra_state(piece) for piece in cut(state, self.num_gemms)]


def _noting_the_count(original: Function) -> Function:
    def _encode_extra_state(self: Any, state: State) -> Any:
        return original(self, {**state, cut_in(self.num_gemms): True} if _TENSORS[0] in state else state)

    return _encode_extra_state


def _passing_emptiness(original: Function) -> Function:
    def _split_extra_state(self: Any, state: Any) -> Any:
        return [state] * self.num_gemms if is_blank(state) else original(self, state)

    return _split_extra_state


def _joining_first(original: Function) -> Function:
    def _load_from_state_dict(self: Any, state_dict: State, prefix: str, *args: Any, **kwargs: Any) -> Any:
        first, *others = names = [f"{prefix}_extra_state{at or ''}" for at in range(self.num_gemms)]
        if others and not any(is_blank(state_dict.get(name)) for name in names):
            pieces = [self._decode_extra_state(state_dict[name]) for name in names]
            if all(pieces):
                state_dict[first] = self._encode_extra_state(join(pieces))
                for name in others:
                    del state_dict[name]
        return original(self, state_dict, prefix, *args, **kwargs)

    return _load_from_state_dict


def install(grouped: type, journal: Journal) -> None:
    if matches("<0.12"):
        journal.set(grouped, "_encode_extra_state", _encode_as_bytes)
        journal.set(grouped, "_split_extra_state", _cut_in_0_11)
    if matches("<0.13"):
        install_wrapper(journal, grouped, "_load_from_state_dict", _joining_first)
    if matches("<0.19"):
        install_wrapper(journal, grouped, "_split_extra_state", _passing_emptiness)
    install_wrapper(journal, grouped, "_encode_extra_state", _noting_the_count)
