"""Translate between the optimizer factory's conditions (to 0.15) and its `config_overrides` (from 0.16)."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from mcompat.engine import refuse
from mcompat.patches.optimizer.impl.param_overrides import combine_param_group_overrides

Condition = Callable[[str, Any], bool]
Group = dict[str, Any]

_FIXED = ("optimizer", "optimizer_cpu_offload", "overlap_param_gather_with_optimizer_step")


def overrides_for(
    config: Any, no_weight_decay: Condition | None, scale_lr: Condition | None, lr_mult: float, skip_embeddings: bool
) -> dict[Any, Any]:
    """Overrides that give the groups which these conditions gave."""
    from megatron.core.optimizer import ParamKey, ParamWithNamePredicate, get_standard_config_overrides

    def key(name: str, condition: Condition) -> Any:
        return ParamKey(with_name_predicate=ParamWithNamePredicate(name, lambda param, name: condition(name, param)))

    overrides: dict[Any, Any] = get_standard_config_overrides(config)
    if no_weight_decay is not None:  # it replaces the rule for biases and norms
        overrides = {key: override for key, override in overrides.items() if "wd_mult" not in override}
        overrides[key("no_weight_decay_cond", no_weight_decay)] = {"wd_mult": 0.0}
    elif skip_embeddings:
        overrides[ParamKey(name="*embedding*")] = {"wd_mult": 0.0}
    if scale_lr is not None and lr_mult != 1.0:
        overrides[key("scale_lr_cond", scale_lr)] = {"lr_mult": float(lr_mult)}
    if config.decoupled_lr is not None:
        overrides[ParamKey(attr="is_embedding_or_output_parameter")]["is_decoupled_lr"] = True
    return overrides


class OverridesAsCondition:
    """Travels through an old factory as its `no_weight_decay_cond`, and sees each parameter with its name there."""

    def __init__(self, overrides: Mapping[Any, Mapping[str, Any]], config: Any) -> None:
        for override in filter(None, overrides.values()):
            for name in _FIXED:
                if name in override and override[name] != getattr(config, name, None):
                    raise ValueError(f"{name} cannot be overridden for some of the parameters")
            if override.get("lr_mult", 1.0) != 1.0:
                why = "its scheduler would apply what later ones ignore; set max_lr and min_lr"
                refuse("lr_mult in config_overrides", since="0.16", why=why)
        self.overrides, self.config = overrides, config
        self.found: dict[int, dict[str, Any]] = {}
        self.regrouped = False

    def __call__(self, name: str, param: Any) -> bool:
        matching = [override for key, override in self.overrides.items() if key.matches(param, name)]
        self.found[id(param)] = combine_param_group_overrides(matching)
        return False

    def regroup(self, groups: list[Group], align_ranks: bool) -> list[Group]:
        """Split the factory's groups by override. With `align_ranks`, every rank gets every group, if only empty."""
        members: dict[tuple[Any, bool], list[Any]] = {}
        for group in groups:
            for param in group["params"]:
                # FSDP groups a shard, but shows the condition the whole parameter.
                override = self.found[id(param) if id(param) in self.found else id(param.orig_param)]
                members.setdefault((tuple(sorted(override.items())), group["is_expert_parallel"]), []).append(param)
        keys = [list(members)]
        if align_ranks:
            keys *= torch.distributed.get_world_size()
            torch.distributed.all_gather_object(keys, list(members))
        self.regrouped = True
        defaults = {"wd_mult": 1.0, "lr_mult": 1.0, "max_lr": self.config.lr, "min_lr": self.config.min_lr}
        return [
            {
                "params": members.get((override, expert), []),
                "is_expert_parallel": expert,
                "is_decoupled_lr": False,
                "default_config": not any("lr" in name for name, _ in override),
                **defaults,
                **dict(override),
            }
            for override, expert in sorted({key for own in keys for key in own})
        ]
