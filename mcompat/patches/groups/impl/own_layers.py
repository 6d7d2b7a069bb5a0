"""Fit what Megatron hands a framework's own class to what that class takes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Collection
from typing import Any

from mcompat.engine import Function, refuse
from mcompat.patches.groups.impl.defaults import default_group, same_group
from mcompat.patches.groups.impl.keywords import translate

# Each keyword that came after 0.11, with the value at which it says nothing.
_FOR_CONSTRUCTOR = {
    **dict.fromkeys(("vp_stage", "name", "pp_layer_offset", "hash_moe_layer_threshold", "tp_group")),
    "is_mtp_layer": False,
    "add_layer_offset": True,
}
_FOR_FORWARD = ("inference_context", "rotary_pos_cos_sin", "padding_mask", "input_ids")


@functools.lru_cache(maxsize=256)
def keywords_of(function: Function) -> Collection[str] | None:
    """None if it takes any keyword."""
    parameters = inspect.signature(function).parameters
    return None if any(p.kind is p.VAR_KEYWORD for p in parameters.values()) else frozenset(parameters)


def _cannot_matter(cls: type, keyword: str, kwargs: dict[str, Any]) -> bool:
    if keyword == "name":
        return getattr(kwargs.get("config"), "quant_recipe", None) is None
    if keyword == "tp_group":
        return same_group(kwargs[keyword], default_group("tp"))
    bases = {base.__name__ for base in cls.__mro__}
    return keyword == "is_mtp_layer" and not bases.isdisjoint(("Attention", "MLP"))


def fit_constructor(cls: Any, kwargs: dict[str, Any]) -> None:
    """Edit `kwargs` in place."""
    accepted = keywords_of(cls.__init__) if isinstance(cls, type) else None  # type: ignore[misc]
    if accepted is None or all(keyword in accepted for keyword in kwargs):
        return
    translate(kwargs, accepted, cls.__name__)
    for keyword in [keyword for keyword in kwargs if keyword in _FOR_CONSTRUCTOR and keyword not in accepted]:
        if kwargs[keyword] is not _FOR_CONSTRUCTOR[keyword] and not _cannot_matter(cls, keyword, kwargs):
            feature = "Interleaved pipelining" if keyword == "vp_stage" else f"{keyword}={kwargs[keyword]!r}"
            refuse(f"{feature} with {cls.__name__}", why=f"add {keyword} to its constructor and pass it on")
        del kwargs[keyword]


class Fitted:
    """Stands for a class where Megatron calls it directly."""

    def __init__(self, cls: type) -> None:
        self._cls = cls

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_cls"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        fit_constructor(self._cls, kwargs)
        return self._cls(*args, **kwargs)


def is_from_core(function: Any) -> bool:
    return (function.__module__ or "").startswith("megatron.core.")


def _has_router(module: Any) -> bool:
    return any(hasattr(part, "router") for part in module.modules())


def _fit_call(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    accepted = keywords_of(type(module).forward) or ()
    if "inference_context" in kwargs and "inference_context" not in accepted and "inference_params" in accepted:
        kwargs.setdefault("inference_params", kwargs.pop("inference_context"))
    for keyword in (keyword for keyword in _FOR_FORWARD if keyword not in accepted):
        # Only a router reads the mask.
        if kwargs.pop(keyword, None) is not None and (keyword != "padding_mask" or _has_router(module)):
            refuse(f"{keyword} with {type(module).__name__}", why="add it to that class's forward and pass it on")
    return args, kwargs


def fit_calls(module: Any, always_handed: Collection[str]) -> None:
    """A hook, for a module whose every call would otherwise be a TypeError."""
    forward = getattr(type(module), "forward", None)
    if forward is None or "forward" in vars(module) or is_from_core(forward):
        return
    accepted = keywords_of(forward)
    if accepted is not None and any(keyword not in accepted for keyword in always_handed):
        module.register_forward_pre_hook(_fit_call, with_kwargs=True)
