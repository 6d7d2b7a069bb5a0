"""Before 0.16 the optimizer factory has no `config_overrides`, nor the classes that they are written in.

`get_megatron_optimizer`, `_get_param_groups_and_buffers` and `_get_param_groups` take them, and make the groups that
0.16 makes. `ParamKey`, its predicates, `ParamGroupOverride`, `get_standard_config_overrides`, `AdamOptimizerConfig` and
`SGDOptimizerConfig` are supplied, and the scheduler follows a group's own `start_wd` and `end_wd`. Refused: `lr_mult`
inside an override, and overrides when a framework has put its own `_get_param_groups` in Megatron's place.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from mcompat.engine import Function, Patch, add, lacks_parameter, mentions, refuse, wrap
from mcompat.engine.actions import load
from mcompat.errors import UsageError
from mcompat.patches._declare import by_position
from mcompat.patches.optimizer.conditions import MODULE, RATES

CONFIG, SCHEDULER = f"{MODULE}.optimizer_config", "megatron.core.optimizer_param_scheduler"
NEUTRAL = {"no_weight_decay_cond": None, "scale_lr_cond": None, "lr_mult": 1.0}
NEW_PARAMETERS = {
    "get_megatron_optimizer": (
        "config",
        "model_chunks",
        "config_overrides",
        "use_gloo_process_groups",
        "pg_collection",
    ),
    "_get_param_groups_and_buffers": (
        *("model_chunks", "model_chunk_offset", "config", "config_overrides", "filter_fn", "buffer_name"),
    ),
    "_get_param_groups": ("model_chunks", "config", "config_overrides"),
}
KEYS = ("ParamKey", "ParamPredicate", "ParamWithNamePredicate")
OVERRIDES = ("ParamGroupOverride", "combine_param_group_overrides")
SUPPLIED = {MODULE: (*KEYS, *OVERRIDES, "get_standard_config_overrides"), CONFIG: KEYS, SCHEDULER: OVERRIDES}
CONFIG_CLASSES = {"AdamOptimizerConfig": "adam", "SGDOptimizerConfig": "sgd"}


def is_new_call(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    values = {**dict(zip(NEW_PARAMETERS[name], args, strict=False)), **kwargs}
    if "config_overrides" in kwargs or isinstance(values.get("config_overrides"), Mapping):
        return True
    if name == "get_megatron_optimizer":
        return len(args) > 3 and isinstance(args[3], bool)
    if name == "_get_param_groups":
        return hasattr(values.get("config"), "decoupled_lr")
    return len(args) == 6 and isinstance(args[5], str)


def call_with_condition(name: str, original: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    from mcompat.patches.optimizer.impl.param_groups import OverridesAsCondition

    values = {**NEUTRAL, **dict(zip(NEW_PARAMETERS[name][: len(args)], args, strict=True)), **kwargs}
    overrides, config = values.pop("config_overrides", None), values["config"]
    if name == "_get_param_groups":
        del values["config"]
        values.update({rate: getattr(config, rate) for rate in RATES})
    if overrides is None:
        return original(**values)
    if values["no_weight_decay_cond"] or values["scale_lr_cond"] or values.get("default_skip_embedding_weight_decay"):
        raise UsageError("pass either config_overrides or no_weight_decay_cond and scale_lr_cond, not both")
    condition = values["no_weight_decay_cond"] = OverridesAsCondition(overrides, config)
    result = original(**values)
    if not condition.regrouped:
        refuse("config_overrides", since="0.16", why="other code has replaced _get_param_groups, and ignored them")
    return result


def split_groups(original: Function) -> Function:
    align_ranks = mentions("all_gather_object")(original)

    def _get_param_groups(*args: Any, **kwargs: Any) -> Any:
        groups = original(*args, **kwargs)
        condition: Any = args[1] if len(args) > 1 else kwargs.get("no_weight_decay_cond")
        return condition.regroup(groups, align_ranks) if hasattr(condition, "regroup") else groups

    return _get_param_groups


def accept_overrides(name: str) -> Function:
    def make(original: Function) -> Function:
        inner = split_groups(original) if name == "_get_param_groups" else original

        def factory(*args: Any, config_overrides: Any = ..., **kwargs: Any) -> Any:
            if config_overrides is not ...:
                kwargs["config_overrides"] = config_overrides
            if is_new_call(name, args, kwargs):
                return call_with_condition(name, inner, args, kwargs)
            return inner(*args, **kwargs)

        return factory

    return make


def decay_by_group(original: Function) -> Function:
    def get_wd(self: Any, param_group: Mapping[str, Any] | None = None) -> Any:
        if param_group is not None:
            self = copy.copy(self)
            vars(self).update({name: param_group[name] for name in ("start_wd", "end_wd") if name in param_group})
        return original(self)

    return get_wd


def follow_group_decay(original: Function) -> Function:
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        for group in self.optimizer.param_groups:
            if "start_wd" in group or "end_wd" in group:
                group["weight_decay"] = self.get_wd(group) * group.get("wd_mult", 1.0)
        return result

    return step


def config_class(name: str) -> type:
    members = {"__module__": CONFIG, "__annotations__": {"optimizer": str}, "optimizer": CONFIG_CLASSES[name]}
    return dataclasses.dataclass(type(name, (sys.modules[CONFIG].OptimizerConfig,), members))


PATCH = Patch(
    id="optimizer-config-overrides",
    symptom="TypeError: get_megatron_optimizer() got an unexpected keyword argument 'config_overrides'",
    when={"megatron-core": ">=0.11,<0.16"},
    actions=[
        *(
            wrap(f"{MODULE}:{n}", accept_overrides(n), needed=lacks_parameter("config_overrides"))
            for n in NEW_PARAMETERS
        ),
        *(
            add(f"{module}:{name}", functools.partial(load, f"mcompat.patches.optimizer.impl.param_overrides:{name}"))
            for module, names in SUPPLIED.items()
            for name in names
        ),
        *(add(f"{CONFIG}:{name}", functools.partial(config_class, name)) for name in CONFIG_CLASSES),
        *(add(f"{MODULE}:{name}", functools.partial(load, f"{CONFIG}:{name}")) for name in CONFIG_CLASSES),
        wrap(f"{SCHEDULER}:OptimizerParamScheduler.get_wd", decay_by_group, needed=lacks_parameter("param_group")),
        wrap(f"{SCHEDULER}:OptimizerParamScheduler.step", follow_group_decay, needed=mentions("lr_mult")),
    ],
    covers=[
        *(f"{MODULE}:{name}(config_overrides)" for name in NEW_PARAMETERS),
        f"{MODULE}:_get_param_groups(config)",
        f"{SCHEDULER}:OptimizerParamScheduler.get_wd(param_group)",
        *(by_position(f"{MODULE}:{name}", 1, *parameters[1:]) for name, parameters in NEW_PARAMETERS.items()),
        by_position(f"{SCHEDULER}:OptimizerParamScheduler.get_wd", 0, "param_group"),
    ],
)
