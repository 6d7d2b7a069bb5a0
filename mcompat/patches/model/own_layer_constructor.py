"""A framework's layer that replaces `TransformerLayer.__init__`, as mcore-bridge's does, stops from 0.20.

The forward pass reads private attributes that the constructor now sets; where an instance lacks one, it gets the value
that the constructor would have given it. 0.21 also put a private class between `TransformerLayer` and its base, so
`super(TransformerLayer, self).__init__(config)` ends there. Such a call goes on to the base, as before.

It can go when frameworks' layers call Megatron's constructor.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Action, Function, Patch, add, has_parameter, mentions, wrap
from mcompat.patches._declare import on

_MODULE = "megatron.core.transformer.transformer_layer"


class Unless:
    """An attribute that an instance's own hides."""

    def __init__(self, compute: Function) -> None:
        self.compute = compute

    def __get__(self, layer: Any, owner: Any = None) -> Any:
        return self if layer is None else self.compute(layer)


def _returns_residual(norm: str) -> Function:
    return lambda layer: getattr(getattr(layer, norm), "returns_residual", False)


def _is_real(norm: str) -> Function:
    return lambda layer: type(getattr(layer, norm)).__name__ != "IdentityOp"


_NORMS = ("input_layernorm", "pre_mlp_layernorm")
_ATTRIBUTES = {
    **{f"_{norm}_returns_residual": _returns_residual(norm) for norm in (*_NORMS, "pre_cross_attn_layernorm")},
    **{f"mhc_checkpoint_{norm}": _is_real(norm) for norm in _NORMS},
    "_legacy_forward_post_mlp": lambda layer: next(
        (
            vars(cls)["_forward_post_mlp"]
            for cls in type(layer).__mro__
            if "_forward_post_mlp" in vars(cls) and cls.__module__ != _MODULE
        ),
        None,
    ),
}


def _default(name: str, compute: Function, range_: str = "") -> Action:
    def is_set_by_constructor(layer: type) -> bool:
        return any(mentions(name)(vars(cls)["__init__"]) for cls in layer.__mro__ if "__init__" in vars(cls))

    return add(
        f"{_MODULE}:TransformerLayer.{name}", lambda: Unless(compute), needed=is_set_by_constructor, when=on(range_)
    )


def pass_to_base(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        from megatron.core.transformer.transformer_layer import _TransformerLayer

        if len(args) > 1 or "submodules" in kwargs or type(self).__module__ == _MODULE:
            original(self, *args, **kwargs)
        else:
            super(_TransformerLayer, self).__init__(*args, **kwargs)

    return __init__


PATCH = Patch(
    id="own-layer-constructor",
    symptom="AttributeError: 'TransformerLayer' object has no attribute '_input_layernorm_returns_residual'",
    when=on(">=0.20"),
    actions=[
        *(_default(name, compute) for name, compute in _ATTRIBUTES.items()),
        *(
            _default(name, lambda layer: None, "<0.21")
            for name in ("_padding_mask_shape_seen", "_cuda_graph_padding_mask_shape")
        ),
        wrap(
            f"{_MODULE}:_TransformerLayer.__init__", pass_to_base, needed=has_parameter("submodules"), when=on(">=0.21")
        ),
    ],
)
