"""Targets and helpers that the attention patches have in common."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from mcompat.engine import Action, Function, has_parameter, signature_of, wrap

CORE_ATTENTION = "megatron.core.transformer.dot_product_attention:DotProductAttention"
ATTENTION_MODULE = "megatron.core.transformer.attention"
ROPE_UTILS = "megatron.core.models.common.embeddings.rope_utils"


def is_megatrons(function: Any) -> bool:
    """Whether a function is Megatron's own code, beneath no wrappers but ours."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    if not home.startswith(("mcompat.", "megatron.core.")):
        return False
    return not hasattr(function, "__wrapped__") or is_megatrons(function.__wrapped__)


def segments_rotate_as_megatron() -> bool:
    """Whether the rope of packed batches is Megatron's. ms-swift's reads the table as one row for each local token."""
    return is_megatrons(sys.modules[ROPE_UTILS]._apply_rotary_pos_emb_thd)


def attention_calls_megatrons_rope() -> bool:
    """ROLL puts an `apply_rotary_pos_emb` of its own into the attention's module."""
    return is_megatrons(vars(sys.modules[ATTENTION_MODULE]).get("apply_rotary_pos_emb"))


def rope_is_megatrons() -> bool:
    """Whether a layer that calls `apply_rotary_pos_emb` on a packed batch gets Megatron's reading of the table."""
    return attention_calls_megatrons_rope() and segments_rotate_as_megatron()


def packs_locally(layer: Any) -> bool:
    """Whether this layer's packed batches go to mcompat's kernels, and not to TransformerEngine's or a framework's."""
    core = getattr(layer, "core_attention", None)
    if hasattr(core, "mcompat_packs"):  # the torch backend's
        return True
    forward = getattr(core, "forward", None)
    while forward is not None and not hasattr(forward, "mcompat_packs"):
        forward = getattr(forward, "__wrapped__", None)
    # Stacks for other devices wrap the local attention in kernels that have conventions of their own.
    import torch

    return forward is not None and not hasattr(torch, "npu")


def wrap_attention_layer(make: Callable[[Any], Function]) -> list[Action]:
    """Wrap the method that runs an attention layer up to its core. From 0.20, schedules also call it directly."""
    methods = {"forward": "<0.20", "forward_pre_attn_and_core_attn": ">=0.20"}
    needed = has_parameter("packed_seq_params")
    return [
        wrap(f"{ATTENTION_MODULE}:Attention.{method}", make, needed=needed, when={"megatron-core": releases})
        for method, releases in methods.items()
    ]


class Argument:
    """One argument of a function, whether it is passed by position or by name. Binding costs 20 times as much."""

    def __init__(self, function: Function, name: str) -> None:
        parameters = signature_of(function).parameters.values()
        positional = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
        self.name = name
        self.index = positional.index(name) if name in positional else sys.maxsize

    def get(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args[self.index] if self.index < len(args) else kwargs.get(self.name)

    def set(self, args: tuple[Any, ...], kwargs: dict[str, Any], value: Any) -> tuple[Any, ...]:
        """Changes `kwargs` in place, and returns the positional arguments."""
        if self.index < len(args):
            return (*args[: self.index], value, *args[self.index + 1 :])
        kwargs[self.name] = value
        return args
