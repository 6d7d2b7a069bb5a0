"""A `TransformerConfig` of 0.11 cannot be pickled, because its default initialisers are local functions.

They become partial applications of `torch.nn.init.normal_`, as on later releases, and draw the same numbers.
"""

from __future__ import annotations

import functools
import math
from typing import Any

from mcompat.engine import Function, Patch, mentions, wrap
from mcompat.patches._declare import by_position


def is_published(function: Function) -> bool:
    """These wrappers never call the original, so they must not cover another patcher's initialiser."""
    home = getattr(function, "__globals__", {}).get("__name__")
    return home == "megatron.core.utils" and not mentions("partial")(function)


def normal(std: float) -> Function:
    import torch

    return functools.partial(torch.nn.init.normal_, mean=0.0, std=std)


def plain(_: Function) -> Function:
    def init_method_normal(sigma: float) -> Any:
        return normal(sigma)

    return init_method_normal


def scaled(_: Function) -> Function:
    def scaled_init_method_normal(sigma: float, num_layers: int, multiplier: float = 2.0) -> Any:
        return normal(sigma / math.sqrt(multiplier * num_layers))

    return scaled_init_method_normal


PATCH = Patch(
    id="picklable-config",
    symptom="AttributeError: Can't pickle local object 'init_method_normal.<locals>.init_'",
    when={"megatron-core": ">=0.11,<0.12"},
    actions=[
        wrap("megatron.core.utils:init_method_normal", plain, needed=is_published),
        wrap("megatron.core.utils:scaled_init_method_normal", scaled, needed=is_published),
    ],
    covers=[
        "megatron.core.utils:scaled_init_method_normal(multiplier)",
        by_position("megatron.core.utils:scaled_init_method_normal", 2, "multiplier"),
    ],
)
