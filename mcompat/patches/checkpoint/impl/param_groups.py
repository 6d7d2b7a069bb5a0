"""Give each parameter group of a running optimizer the saved settings that belong to it, and the step count."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from mcompat.distcp.optimizers import GROUP_IDENTITY
from mcompat.errors import UnsupportedError

Group = dict[str, Any]

_SCHEDULE = ("max_lr", "min_lr", "start_wd", "end_wd", "optimizer")
# These say which parameters a group holds. The releases spell them differently, so the running group's stay.
_SPELLING = (*GROUP_IDENTITY, "is_dsa_indexer", "default_config", "params")


def _values(group: Group, keys: Sequence[str]) -> list[Any]:
    return [group.get(key) for key in keys]


def _rates(group: Group) -> list[float]:
    """Up to 0.15 a group has a factor or a flag where, from 0.16, it states its own rate."""
    return [(group.get(key) or 0.0) * group.get("lr_mult", 1.0) for key in ("max_lr", "min_lr")]


def _identical(live: Group, saved: Group) -> bool:
    return _values(live, GROUP_IDENTITY + _SCHEDULE) == _values(saved, GROUP_IDENTITY + _SCHEDULE)


def _same_schedule(live: Group, saved: Group) -> bool:
    others = ("wd_mult", "start_wd", "end_wd", "optimizer")
    return _values(live, others) == _values(saved, others) and all(map(math.isclose, _rates(live), _rates(saved)))


def _same_role(live: Group, saved: Group) -> bool:
    """Holds when the learning rate was changed for the resumed run."""
    keys = ("wd_mult", "lr_mult", "is_decoupled_lr", "optimizer")
    return _values(live, keys) == _values(saved, keys) and _has_own_rate(live) == _has_own_rate(saved)


def _has_own_rate(group: Group) -> bool:
    return not group.get("default_config", True) or group.get("lr_mult", 1.0) != 1 or bool(group.get("is_decoupled_lr"))


def _counterpart(position: int, live: Sequence[Group], saved: Sequence[Group]) -> Group | None:
    group = live[position]
    # The indexer's parameters had no group of their own before 0.21.
    peers = [s for s in saved if s.get("is_dsa_indexer", False) == group.get("is_dsa_indexer", False)] or saved
    for alike in (_identical, _same_schedule):
        if found := [other for other in peers if alike(group, other)]:
            nearest = next((other for other in saved[position : position + 1] if alike(group, other)), found[0])
            return {**nearest, **{key: group[key] for key in _SCHEDULE if key in group}}
    found = [other for other in peers if _same_role(group, other)]
    if len(found) > 1 and len(live) == len(saved) and all(map(_same_role, live, saved)):
        return saved[position]
    return found[0] if len(found) == 1 else None


def _label(group: Group) -> str:
    return "(" + ", ".join(f"{key}={group[key]!r}" for key in GROUP_IDENTITY + _SCHEDULE if key in group) + ")"


def is_torch_adam(group: Group) -> bool:
    """torch's Adam counts steps for each parameter; TransformerEngine's and apex's count them in the group."""
    return "amsgrad" in group


def is_fused_adam(group: Group) -> bool:
    return "bias_correction" in group


def matched(live: Sequence[Group], saved: Sequence[Group], where: str) -> list[Group]:
    """One group of settings for each of `live`, in its order and with its spelling."""
    result = []
    for position, group in enumerate(live):
        other = _counterpart(position, live, saved)
        if other is None and group.get("params") != []:
            raise UnsupportedError(
                f"{where} has no parameter group that matches {_label(group)}; it has {', '.join(map(_label, saved))}"
            )
        other = other or {}  # a group that is empty on this rank updates nothing
        same_class = is_torch_adam(group) == is_torch_adam(other)
        kept = {key: other[key] for key in other if key not in _SPELLING and (same_class or key in group)}
        result.append({**group, **kept})
    return result


def step_count(states: Sequence[dict[str, Any]], where: str) -> int | None:
    """The count in the saved states of one optimizer or chain; None if it never stepped or does not count."""
    steps = {state.get("state", {}).get("common_step") for state in states} - {None}
    # A group that is empty on the saving rank has no count, or that of an earlier resumption.
    steps = steps or {max((group.get("step") or 0 for state in states for group in state["param_groups"]), default=0)}
    counts = {int(step) for step in steps}
    if len(counts) > 1:
        raise UnsupportedError(f"{where} has several step counts: {sorted(counts)}")
    return counts.pop() or None
