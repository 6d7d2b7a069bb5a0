"""`recompute_modules` chooses what selective recomputation covers from 0.12; 0.11 has only `moe_layer_recompute`.

On 0.11, "core_attn" and "moe" are honoured, alone or together, and the other modules are refused. From 0.12
`moe_layer_recompute=True` still works, except beside full recomputation, which 0.11 allowed: there it is dropped if
every layer is recomputed anyway. The results are the same either way.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, mentions, not_, refuse, wrap
from mcompat.engine.fields import Field, add_fields, given

CONFIG = "megatron.core.transformer.transformer_config:TransformerConfig"
NAME = "recompute_modules"
OLD = {"megatron-core": "<0.12"}


def chosen(config: Any) -> Any:
    """The modules that the config was asked to recompute selectively, if any."""
    return given(config, NAME) if config.recompute_granularity == "selective" else None


def check_and_translate(config: Any, _: object = None) -> None:
    modules = chosen(config) or ()
    if others := [module for module in modules if module not in ("core_attn", "moe")]:
        refuse(f"{NAME}={others!r}", since="0.12", why="it can recompute only 'core_attn' and 'moe'")
    if "moe" in modules:
        config.moe_layer_recompute = True


def follow_choice(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if (modules := chosen(self.config)) is not None:
            check_and_translate(self.config)  # it may have changed since it was built; attention precedes the experts
            self.checkpoint_core_attention = "core_attn" in modules

    return __init__


def allow_beside_full(original: Function) -> Function:
    def __post_init__(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.moe_layer_recompute and self.recompute_granularity == "full" and self.recompute_method == "uniform":
            self.moe_layer_recompute = False
        return original(self, *args, **kwargs)

    return __post_init__


PATCH = Patch(
    id="recompute-modules",
    symptom="TypeError: TransformerConfig.__init__() got an unexpected keyword argument 'recompute_modules'",
    when={"megatron-core": ">=0.11"},
    actions=[
        add_fields(CONFIG, lambda: [Field(NAME, then=check_and_translate)], when=OLD),
        wrap(
            "megatron.core.transformer.attention:Attention.__init__",
            follow_choice,
            needed=not_(mentions(NAME)),
            when=OLD,
        ),
        wrap(f"{CONFIG}.__post_init__", allow_beside_full, needed=mentions(NAME), when={"megatron-core": ">=0.12"}),
    ],
    covers=[f"{CONFIG}({NAME})"],
)
