"""On 0.13 to 0.18, loading optimizer state confuses groups that differ only in their rates or decay schedule.

Saved groups are matched by four keys that leave out `max_lr`, `min_lr`, `start_wd` and `end_wd`, which are what
`config_overrides` and, from 0.16, `decoupled_lr` set. Every such group then resumes with the last one's settings: the
distributed optimizer says nothing, and the others raise if the groups' sizes differ. Groups that share the four keys
are matched in order.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from mcompat.engine import Function, Patch, corrected, has_parameter, mentions, wrap

KEY = "is_decoupled_lr"
IDENTIFIER = ("wd_mult", "lr_mult", "is_expert_parallel", KEY)
SETTINGS = ("max_lr", "min_lr", "start_wd", "end_wd")
Groups = Iterable[dict[str, Any]]


class Numbered(NamedTuple):
    value: Any
    number: int


def twins(groups: Groups) -> dict[Any, list[dict[str, Any]]]:
    found = defaultdict(list)
    for group in groups:
        if KEY in group:
            found[tuple(group.get(key) for key in IDENTIFIER)].append(group)
    return {identifier: members for identifier, members in found.items() if len(members) > 1}


@contextlib.contextmanager
def told_apart(current: Callable[[], Groups], saved: Groups) -> Iterator[None]:
    """Number the twins on both sides, in a key that Megatron matches by. Loading may replace the current groups."""
    theirs, numbered = twins(saved), []
    for identifier, members in twins(current()).items():
        if len(members) == len(theirs.get(identifier, ())):
            if len({repr([group.get(key) for key in SETTINGS]) for group in theirs[identifier]}) > 1:
                corrected(PATCH.id, "parameter groups would resume with the rates and weight decay of another group")
            numbered += [*enumerate(members), *enumerate(theirs[identifier])]
    for number, group in numbered:
        if not isinstance(group[KEY], Numbered):
            group[KEY] = Numbered(group[KEY], number)
    try:
        yield
    finally:
        for group in [*(group for _, group in numbered), *current()] if numbered else ():
            if isinstance(group.get(KEY), Numbered):
                group[KEY] = group[KEY].value


def in_matching(original: Function) -> Function:
    def _filter_and_reorder_param_groups(current_groups: Groups, state_dict_groups: Groups) -> Any:
        with told_apart(lambda: current_groups, state_dict_groups):
            return original(current_groups, state_dict_groups)

    return _filter_and_reorder_param_groups


def in_loading(original: Function) -> Function:
    def load_state_dict(self: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        saved = ((state_dict or {}).get("optimizer") or {}).get("param_groups", ())
        with told_apart(lambda: getattr(self.optimizer, "param_groups", ()), saved):
            return original(self, state_dict, *args, **kwargs)

    return load_state_dict


# Only groups that the release would confuse are touched.
PATCH = Patch(
    id="twin-param-groups",
    symptom="After a resume, parameter groups with different learning rates all have the same one",
    when={"megatron-core": ">=0.13,<0.19"},
    kind="correction",
    actions=[
        wrap(
            "megatron.core.optimizer.optimizer:MegatronOptimizer._filter_and_reorder_param_groups",
            in_matching,
            confirm=has_parameter("state_dict_groups"),
        ),
        wrap(
            "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer.load_state_dict",
            in_loading,
            confirm=mentions("param_groups"),
        ),
    ],
)
