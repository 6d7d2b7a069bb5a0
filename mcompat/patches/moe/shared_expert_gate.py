"""The shared expert's gate is `params["gate"]` of its spec to 0.15, then the config's `moe_shared_expert_gate`.

Either turns it on, on every release. verl sets the first for Qwen2-MoE; from 0.17 that also needs `partial-specs`.
"""

from __future__ import annotations

import copy
from typing import Any

from mcompat.engine import Function, Patch, has_parameter, mentions, wrap
from mcompat.engine.fields import Field, add_fields, given

CONFIG = "megatron.core.transformer.transformer_config:TransformerConfig"
NAME = "moe_shared_expert_gate"
OLD, NEW = {"megatron-core": "<0.16"}, {"megatron-core": ">=0.16"}


def follow_config(original: Function) -> Function:
    def __init__(self: Any, config: Any, submodules: Any, gate: bool = False, *args: Any, **kwargs: Any) -> None:
        original(self, config, submodules, gate or given(config, NAME, False), *args, **kwargs)

    return __init__


def follow_spec(original: Function) -> Function:
    def build_module(spec_or_module: Any, *args: Any, **kwargs: Any) -> Any:
        if "gate" in kwargs and "gate" in getattr(spec_or_module, "params", ()) and kwargs.pop("gate"):
            spec_or_module = copy.copy(spec_or_module)
            spec_or_module.params = {**spec_or_module.params, "gate": True}
        return original(spec_or_module, *args, **kwargs)

    return build_module


# Both wrappers act only on calls that raised without them.
PATCH = Patch(
    id="shared-expert-gate",
    symptom="TypeError: SharedExpertMLP() got multiple values for keyword argument 'gate'",
    when={"megatron-core": ">=0.11"},
    actions=[
        add_fields(CONFIG, lambda: [Field(NAME, False)], when=OLD),
        wrap(
            "megatron.core.transformer.moe.shared_experts:SharedExpertMLP.__init__",
            follow_config,
            confirm=has_parameter("gate"),
            when=OLD,
        ),
        wrap("megatron.core.transformer.spec_utils:build_module", follow_spec, confirm=mentions("params"), when=NEW),
    ],
    covers=[f"{CONFIG}({NAME})"],
)
