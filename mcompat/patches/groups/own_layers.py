"""From 0.13 Megatron hands its process groups and `vp_stage` to every layer in a spec, including a framework's own.

A class written for another release then fails on a keyword that it does not know. `build_module` now passes the bundle
under the name that the class takes. A class that takes none is built without it if the groups are the default ones,
and without `vp_stage` if that is None; otherwise it is refused, since it would work on the wrong groups or layers.

It can go when frameworks' layers take `pg_collection` and `vp_stage`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Collection
from typing import Any

from mcompat.engine import Function, Patch, mentions, refuse, wrap
from mcompat.patches._declare import kept_from_overrides


@functools.lru_cache(maxsize=256)
def _keywords(constructor: Function) -> Collection[str] | None:
    """None if it takes any keyword."""
    parameters = inspect.signature(constructor).parameters
    return None if any(p.kind is p.VAR_KEYWORD for p in parameters.values()) else frozenset(parameters)


def fit_keywords(original: Function) -> Function:
    from mcompat.patches.groups.impl.keywords import KEYWORDS, translate

    def build_module(*args: Any, **kwargs: Any) -> Any:
        cls: Any = args and getattr(args[0], "module", args[0])
        passes_any = "vp_stage" in kwargs or not KEYWORDS.isdisjoint(kwargs)
        if passes_any and isinstance(cls, type) and (accepted := _keywords(cls.__init__)) is not None:  # type: ignore[misc]
            translate(kwargs, accepted, cls.__name__)
            if "vp_stage" not in accepted and kwargs.pop("vp_stage", None) is not None:
                why = "add vp_stage to its constructor and pass it on"
                refuse(f"Interleaved pipelining with {cls.__name__}", until="0.12", why=why)
        return original(*args, **kwargs)

    return build_module


PATCH = Patch(
    id="own-layer-keywords",
    symptom="TypeError: Gemma3TransformerLayer.__init__() got an unexpected keyword argument 'pg_collection'",
    when={"megatron-core": ">=0.11"},
    actions=[wrap("megatron.core.transformer.spec_utils:build_module", fit_keywords, confirm=mentions("submodules"))],
    refuses=kept_from_overrides("__init__", "pg_collection", "model_comm_pgs", "vp_stage"),
)
