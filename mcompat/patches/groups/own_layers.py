"""Newer releases hand more keywords to every layer, attention and MLP in a spec, including a framework's own.

A class written for another release then fails on a keyword that it does not know. It now gets the process groups under
the name that it takes, and `inference_context` as `inference_params`. Any other keyword that it lacks is left out where
that cannot matter: default groups, a value that turns the feature off, a `name` without a quantization recipe, a
`padding_mask` without a router. Otherwise it is refused, since the class would work on the wrong groups or layers.

It can go when frameworks' layers pass on the keywords that they do not know.
"""

from __future__ import annotations

import copy
from typing import Any

from mcompat.engine import Function, Patch, has_parameter, mentions, wrap
from mcompat.patches._declare import kept_from_overrides, on
from mcompat.patches.attention._shared import Argument
from mcompat.versions import matches

_TRANSFORMER = "megatron.core.transformer"


def _always_handed(*keywords: str) -> list[str]:
    since = {"inference_context": "0.12", "rotary_pos_cos_sin": "0.15", "padding_mask": "0.16"}
    return [keyword for keyword in keywords or since if matches(f">={since[keyword]}")]


def _is_foreign(cls: Any) -> bool:
    return isinstance(cls, type) and not cls.__module__.startswith("megatron.core.")


def fit_keywords(original: Function) -> Function:
    from mcompat.patches.groups.impl.own_layers import fit_constructor

    def build_module(*args: Any, **kwargs: Any) -> Any:
        fit_constructor(args and getattr(args[0], "module", args[0]), kwargs)
        return original(*args, **kwargs)

    return build_module


def fit_dense_mlp(original: Function) -> Function:
    from mcompat.patches.groups.impl.own_layers import Fitted

    def as_mlp_submodule(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return original(Fitted(cls) if _is_foreign(cls) else cls, *args, **kwargs)

    return as_mlp_submodule


def fit_core_attention(original: Function) -> Function:
    from mcompat.patches.groups.impl.own_layers import Fitted, keywords_of

    parts = Argument(original, "submodules")

    def __init__(*args: Any, **kwargs: Any) -> None:
        submodules = parts.get(args, kwargs)
        core: Any = getattr(submodules, "core_attention", None)
        if _is_foreign(core) and "pg_collection" not in (keywords_of(core.__init__) or ["pg_collection"]):
            submodules = copy.copy(submodules)
            submodules.core_attention = Fitted(core)
            args = parts.set(args, kwargs, submodules)
        original(*args, **kwargs)

    return __init__


def fit_attention_and_mlp(original: Function) -> Function:
    from mcompat.patches.groups.impl.own_layers import fit_calls

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        fit_calls(self.self_attention, _always_handed("inference_context", "rotary_pos_cos_sin"))
        fit_calls(self.mlp, _always_handed("padding_mask"))

    return __init__


def fit_layers(original: Function) -> Function:
    from mcompat.patches.groups.impl.own_layers import fit_calls, is_from_core

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        # A framework's own block knows how to call its layers.
        for layer in self.layers if is_from_core(type(self).forward) else ():
            fit_calls(layer, _always_handed())

    return __init__


def _wrap(target: str, make: Any, parameter: str, releases: str) -> Any:
    return wrap(f"{_TRANSFORMER}.{target}", make, confirm=has_parameter(parameter), when=on(releases))


PATCH = Patch(
    id="own-layer-keywords",
    symptom="TypeError: Gemma3TransformerLayer.__init__() got an unexpected keyword argument 'pg_collection'",
    when=on(">=0.11"),
    actions=[
        wrap(f"{_TRANSFORMER}.spec_utils:build_module", fit_keywords, confirm=mentions("submodules")),
        _wrap("mlp:MLP.as_mlp_submodule", fit_dense_mlp, "is_mtp_layer", ">=0.18"),
        _wrap("attention:Attention.__init__", fit_core_attention, "submodules", ">=0.16"),
        _wrap("transformer_layer:TransformerLayer.__init__", fit_attention_and_mlp, "submodules", ">=0.12,<0.21"),
        _wrap("transformer_layer:_TransformerLayer.__init__", fit_attention_and_mlp, "submodules", ">=0.21"),
        _wrap("transformer_block:TransformerBlock.__init__", fit_layers, "spec", ">=0.12"),
    ],
    refuses=[
        *kept_from_overrides("__init__", "pg_collection", "model_comm_pgs", "tp_group", "vp_stage", "name"),
        *kept_from_overrides("__init__", "is_mtp_layer", "pp_layer_offset", "hash_moe_layer_threshold"),
        *kept_from_overrides("forward", "inference_context", "rotary_pos_cos_sin", "padding_mask"),
    ],
)
