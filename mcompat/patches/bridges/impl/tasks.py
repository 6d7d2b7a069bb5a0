"""Check megatron-bridge's conversion tasks, so that no parameter is passed over without a word."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mcompat import weights as declarations
from mcompat.patches.bridges.impl import unused_weights
from mcompat.value_head.head import chunks_of

_EXPERT = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


@dataclass
class Build:
    """What the calls under one outermost `build_conversion_tasks` have found."""

    names: list[str] | None = None  # every global name that needs a task
    unmapped: list[str] = field(default_factory=list)
    whole: list[Any] = field(default_factory=list)  # the tasks before a partial load leaves some out


def needing_tasks(bridge: Any, names: Sequence[str]) -> list[str]:
    """The global names without the value head and the declared parameters. They are the same on every rank."""
    skipped = set(filter(declarations.is_value_head, names))
    if declared := list(filter(declarations.is_declared, names)):
        skipped.update(without_mapping(bridge, bridge.mapping_registry(), declared))
    return [name for name in names if name not in skipped]


def without_mapping(bridge: Any, registry: Any, names: Sequence[str]) -> list[str]:
    unadapted = getattr(bridge, "_get_lora_unwrapped_name", str)
    return [name for name in names if registry.megatron_to_hf_lookup(unadapted(name)) is None]


def is_empty(task: Any) -> bool:
    return task is None or task.mapping is None


def name_of(task: Any) -> str:
    return str(getattr(task, "global_param_name", task.param_name))


def empty_slots(tasks: Sequence[Any], names: Sequence[str]) -> list[str]:
    """The parameters that the empty tasks stand for."""
    for slots in (names, _without_output_layer(names)):
        if len(slots) == len(tasks):
            return [name for name, task in zip(slots, tasks, strict=True) if is_empty(task)]
    return without_task(tasks, names)


def without_task(tasks: Sequence[Any], names: Sequence[str]) -> list[str]:
    return sorted(set(_without_output_layer(names)) - {name_of(task) for task in tasks if not is_empty(task)})


def _without_output_layer(names: Sequence[str]) -> list[str]:
    """That of a tied model gets no slot."""
    return [name for name in names if "output_layer" not in name]


def _weights_of(task: Any) -> list[str]:
    wanted = task.mapping.hf_param
    return [wanted] if isinstance(wanted, str) else list(wanted.values())


def _source_of(hf_pretrained: Any) -> Any:
    return getattr(getattr(hf_pretrained, "state", None), "source", None)


def reject_unused(tasks: Sequence[Any], hf_pretrained: Any) -> None:
    """Every stage has every task, so all agree."""
    if (source := _source_of(hf_pretrained)) is not None:
        unused_weights.reject_other_head(source.get_all_keys(), hf_pretrained.state.__getitem__, hf_pretrained.config)
        taken = {name for task in tasks if not is_empty(task) for name in _weights_of(task)}
        unused = unused_weights.find(source.get_all_keys(), taken, hf_pretrained.state.__getitem__)
        unused_weights.reject(unused, getattr(hf_pretrained, "model_name_or_path", ""), hf_pretrained.config)


def missing_weights(tasks: Sequence[Any], hf_pretrained: Any) -> dict[str, list[str]]:
    """For each parameter, its weights that the checkpoint lacks. Every stage has every task, so all agree."""
    if (source := _source_of(hf_pretrained)) is None:
        return {}
    present, missing = set(source.get_all_keys()), {}
    for task in tasks:
        if is_empty(task) or getattr(task.mapping, "allow_hf_name_mismatch", False):
            continue
        if absent := [name for name in _weights_of(task) if name not in present]:
            missing[name_of(task)] = absent
    return missing


def missing_elsewhere(tasks: Sequence[Any], hf_pretrained: Any, model: Any) -> list[str]:
    """The missing weights of all experts. A rank has tasks only for its own, and would wait for the one that raises."""
    from megatron.core.utils import get_model_config

    config, source = get_model_config(chunks_of(model)[0]), _source_of(hf_pretrained)
    if source is None or getattr(config, "expert_model_parallel_size", 1) == 1:
        return []
    exact = (task for task in tasks if not (is_empty(task) or getattr(task.mapping, "allow_hf_name_mismatch", False)))
    forms = {_EXPERT.sub("{}", name) for task in exact for name in _weights_of(task) if _EXPERT.search(name)}
    wanted = {form.format(number) for form in forms for number in range(config.num_moe_experts)}
    return sorted(wanted - set(source.get_all_keys()))


def loadable(tasks: Sequence[Any], missing: dict[str, list[str]]) -> list[Any]:
    declarations.report_partial_load(missing)
    return [task for task in tasks if is_empty(task) or name_of(task) not in missing]
