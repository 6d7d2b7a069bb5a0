"""From 0.21 a layer takes `hidden_states` by position only. Frameworks' own blocks pass it by name, as Megatron's did.

The transformer and Mamba layers take it either way. It can go when frameworks pass it by position.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, signature_of, wrap

_LAYER = "megatron.core.transformer.transformer_layer:_TransformerLayer"
_TARGETS = (f"{_LAYER}.forward", f"{_LAYER}._forward_attention", "megatron.core.ssm.mamba_layer:MambaLayer.forward")


def accept_by_name(original: Function) -> Function:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not args and "hidden_states" in kwargs:
            return original(self, kwargs.pop("hidden_states"), **kwargs)
        return original(self, *args, **kwargs)

    return method


def is_by_position(method: Function) -> bool:
    parameter = signature_of(method).parameters.get("hidden_states")
    return parameter is not None and parameter.kind is parameter.POSITIONAL_ONLY


PATCH = Patch(
    id="layer-hidden-states-keyword",
    symptom="TypeError: _TransformerLayer.forward() missing 1 required positional argument: 'hidden_states'",
    when={"megatron-core": ">=0.21"},
    actions=[wrap(target, accept_by_name, needed=is_by_position) for target in _TARGETS],
    covers=[f"{target.replace(':_', ':')}(hidden_states)" for target in _TARGETS],
)
