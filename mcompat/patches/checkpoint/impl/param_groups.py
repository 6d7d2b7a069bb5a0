"""Give each parameter group of a running optimizer the saved settings that belong to it, and the step count."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from mcompat.distcp import optimizers
from mcompat.distcp.optimizers import GROUP_IDENTITY
from mcompat.engine import warn_once
from mcompat.errors import UnsupportedError
from mcompat.versions import matches

Group = dict[str, Any]

_RATES = ("max_lr", "min_lr")
_SCHEDULE = (*_RATES, "start_wd", "end_wd", "optimizer")
_ROLE = ("wd_mult", "optimizer")
# These say which parameters a group holds, or how and where they are updated, so the running group's stay.
_RUNNING = {
    *(*GROUP_IDENTITY, *_SCHEDULE, "is_dsa_indexer", "default_config", "params", "fused", "foreach", "capturable"),
    *("offload_fraction", "cpu_optimizer_cls", "gpu_optimizer_cls", "param_update_in_fp32"),
    *("pin_cpu_grads", "pin_cpu_params", "overlap_cpu_optimizer_d2h_h2d"),
}
# From 0.19 `load_state_dict` knows a group by its schedule, so the saved one travels under this key until that is done.
_SAVED_SCHEDULE = "mcompat_saved_schedule"


def _values(group: Group, keys: Sequence[str]) -> list[Any]:
    return [group.get(key) for key in keys]


def _rate(group: Group, key: str = "max_lr") -> float:
    """A group has a factor, as up to 0.15, or states its own rate."""
    return float((group.get(key) or 0.0) * group.get("lr_mult", 1.0))


def _same_schedule(one: Group, other: Group) -> bool:
    keys = (*_ROLE, "start_wd", "end_wd")
    same_rates = all(math.isclose(_rate(one, key), _rate(other, key)) for key in _RATES)
    return same_rates and _values(one, keys) == _values(other, keys)


def _distinct(groups: Sequence[Group]) -> list[Group]:
    """One of each set of groups that update their parameters alike."""
    keys, kept = ("betas", "eps", "momentum"), list[Group]()
    for group in groups:
        if not any(_same_schedule(group, other) and _values(group, keys) == _values(other, keys) for other in kept):
            kept.append(group)
    return kept


def _follows_the_base(group: Group) -> bool:
    """Whether its `max_lr` is the optimizer's own, and not one that was set for this group."""
    return not group.get("is_decoupled_lr") and (group.get("default_config", True) or group.get("lr_mult", 1.0) != 1)


def _is_ordinary(group: Group) -> bool:
    return _follows_the_base(group) and group.get("lr_mult", 1.0) == 1


def _base(groups: Sequence[Group]) -> float:
    return max((group.get("max_lr") or 0.0 for group in groups if _follows_the_base(group)), default=0.0)


def _label(group: Group) -> str:
    return "(" + ", ".join(f"{key}={group[key]!r}" for key in GROUP_IDENTITY + _SCHEDULE if key in group) + ")"


def is_torch_adam(group: Group) -> bool:
    """torch's Adam counts steps for each parameter; TransformerEngine's and apex's count them in the group."""
    return "amsgrad" in group


def is_fused_adam(group: Group) -> bool:
    return "bias_correction" in group


@dataclass
class _Inference:
    """For a checkpoint that does not say which parameters its groups held: go by their settings."""

    live: Sequence[Group]
    saved: Sequence[Group]

    def _peers(self, group: Group) -> list[Group]:
        peers = [other for other in self.saved if _values(other, _ROLE) == _values(group, _ROLE)]
        # The indexer's parameters had no group of their own before 0.21.
        for trait in (_is_ordinary, lambda one: one.get("is_dsa_indexer", False)):
            peers = [peer for peer in peers if trait(peer) == trait(group)] or peers
        return peers

    def _at(self, group: Group, factor: float) -> list[Group]:
        return [peer for peer in self._peers(group) if math.isclose(_rate(peer) * factor, _rate(group))]

    def _by_rate(self, group: Group) -> list[Group]:
        """The optimizer's rate may have been changed, and the groups' own rates with it or not."""
        change = _base(self.live) / _base(self.saved) if _base(self.saved) else 1.0
        changed, unchanged = self._at(group, change), self._at(group, 1.0)
        if _follows_the_base(group) or math.isclose(change, 1.0) or not (changed and unchanged):
            return changed or unchanged
        own = [other for other in self.live if not _follows_the_base(other)]
        fitting = [factor for factor in (change, 1.0) if all(self._at(other, factor) for other in own)]
        return self._at(group, fitting[0]) if len(fitting) == 1 else []

    def _the_only_other(self, group: Group) -> list[Group]:
        """Its rate is new, but on each side one group alone is of its kind."""

        def kind(other: Group) -> list[Any]:
            return [_follows_the_base(other), *_values(other, (*_ROLE, "lr_mult"))]

        here, there = ([other for other in side if kind(other) == kind(group)] for side in (self.live, self.saved))
        # Up to 0.13 a rank has only its own stage's groups, so the one may be another stage's.
        is_complete = group.get("is_decoupled_lr") or matches(">=0.14")
        return there if is_complete and len(_distinct(here)) == len(_distinct(there)) == 1 else []

    def counterparts(self, group: Group) -> list[Group]:
        found = self._by_rate(group) or self._the_only_other(group)
        for key in (*_SCHEDULE[1:], *GROUP_IDENTITY, "betas", "eps"):
            found = [other for other in found if other.get(key) == group.get(key)] or found
        return found


@dataclass
class Matching:
    live: Sequence[Group]
    saved: Sequence[Group]
    where: str
    # For each of `live`, the saved groups that its parameters are known to have been in.
    recorded: Sequence[dict[str, Group]] = ()

    def _refuse(self, group: Group, why: str = "") -> NoReturn:
        saved = ", ".join(map(_label, _distinct(self.saved)))
        raise UnsupportedError(f"{self.where} has no parameter group that matches {_label(group)}{why}; it has {saved}")

    def _counterpart(self, position: int) -> Group:
        group, recorded = self.live[position], self.recorded[position] if self.recorded else {}
        found = _distinct([*recorded.values()] or _Inference(self.live, self.saved).counterparts(group))
        if len(found) == 1 and _values(found[0], _ROLE) == _values(group, _ROLE):
            # Megatron's own copy may hold tensors where the record has numbers.
            return next(other for other in self.saved if len(_distinct([other, found[0]])) == 1)
        if group.get("params") == []:
            return {}  # a group that is empty on this rank updates nothing
        self._refuse(group, "".join(f"; {name} was in {_label(other)}" for name, other in recorded.items()))

    def _saved_schedule(self, group: Group, other: Group) -> Group:
        """In the running group's spelling."""
        schedule = {key: other[key] for key in _SCHEDULE if key in other}
        if other.get("lr_mult", 1.0) != (factor := group.get("lr_mult", 1.0)):
            if not factor:
                self._refuse(group)
            schedule.update({key: _rate(other, key) / factor for key in _RATES if other.get(key)})
        warn_once(
            f"{self.where} was saved with another schedule for its learning rate or weight decay than this optimizer "
            "has. The saved one stays, as in Megatron; to change it, set it in optimizer.param_groups after loading."
        )
        return schedule

    def groups(self) -> list[Group]:
        """One group of settings for each of `live`, in its order and with its spelling."""
        pairs = [(group, self._counterpart(position)) for position, group in enumerate(self.live)]
        result = []
        for group, other in pairs:
            sharing = [one for one, theirs in pairs if theirs is other and one.get("params") != []]
            if other and not all(_same_schedule(sharing[0], one) for one in sharing):
                self._refuse(sharing[-1], ": its parameters had no group of their own")
            same_class = is_torch_adam(group) == is_torch_adam(other)
            kept = {key: other[key] for key in other if key not in _RUNNING and (same_class or key in group)}
            if other and not _same_schedule(group, other):
                kept[_SAVED_SCHEDULE] = self._saved_schedule(group, other)
            result.append({**group, **kept})
        return result


def with_running_schedules(state: Any, live: Sequence[Group]) -> Any:
    """For a state that `load` has not matched, such as a `state_dict()`, if Megatron would not know its groups."""
    inner = optimizers.inner_state(state) if isinstance(state, dict) else {}
    saved = inner.get("param_groups", ())
    known = [_values(other, _SCHEDULE) for other in saved]
    if len(saved) != len(live) or all(_values(group, _SCHEDULE) in known for group in live):
        return state
    groups = Matching(live, saved, "the optimizer's state").groups()
    for group, other in zip(groups, saved, strict=True):
        group["params"] = other.get("params")  # Megatron, too, takes these by position
    inner = {**inner, "param_groups": groups}
    return inner if optimizers.kind_of(state) == optimizers.PLAIN else {**state, "optimizer": inner}


def restore_schedules(groups: Sequence[Group]) -> None:
    for group in groups:
        group.update(group.pop(_SAVED_SCHEDULE, {}))


def step_count(states: Sequence[dict[str, Any]], where: str) -> int | None:
    """The count in the saved states of one optimizer or chain; None if it never stepped or does not count."""
    steps = {state.get("state", {}).get("common_step") for state in states} - {None}
    # A group that is empty on the saving rank has no count, or that of an earlier resumption.
    steps = steps or {max((group.get("step") or 0 for state in states for group in state["param_groups"]), default=0)}
    counts = {int(step) for step in steps}
    if len(counts) > 1:
        raise UnsupportedError(f"{where} has several step counts: {sorted(counts)}")
    return counts.pop() or None
