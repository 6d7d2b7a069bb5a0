"""From 0.20 the model reads its output layer's `gather_output`, and from 0.21 it passes `output_dtype=`.

A framework's own layer, such as a critic's, has neither. The patch gives it the attribute, which only labels the
logits for Megatron's tensor observers, and withholds the keyword while it is None; a request for another dtype is
refused. The patch can go when frameworks' layers have caught up.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

from mcompat.engine import Function, Patch, mentions, refuse, wrap


@functools.cache
def _takes_output_dtype(forward: Any) -> bool:
    parameters = inspect.signature(forward).parameters
    return "output_dtype" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def withhold_output_dtype(layer: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if (dtype := kwargs.pop("output_dtype", None)) is not None:
        refuse(f"the output layer {type(layer).__name__}", until="0.20", why=f"it cannot be asked for {dtype} output")
    return args, kwargs


def adapt_layer(original: Function) -> Function:
    def _postprocess(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Frameworks swap the layer in after the model is built, so this cannot be done any earlier.
        if (layer := self._modules.get("output_layer")) is not None:
            if not hasattr(layer, "gather_output"):
                layer.gather_output = not self.parallel_output
            if (
                not _takes_output_dtype(layer.__class__.forward)
                and withhold_output_dtype not in layer._forward_pre_hooks.values()
            ):
                layer.register_forward_pre_hook(withhold_output_dtype, with_kwargs=True)
        return original(self, *args, **kwargs)

    return _postprocess


PATCH = Patch(
    id="own-output-layer",
    symptom="TypeError: LinearForLastLayer.forward() got an unexpected keyword argument 'output_dtype'",
    when={"megatron-core": ">=0.20"},
    actions=[
        wrap("megatron.core.models.gpt.gpt_model:GPTModel._postprocess", adapt_layer, needed=mentions("gather_output"))
    ],
)
