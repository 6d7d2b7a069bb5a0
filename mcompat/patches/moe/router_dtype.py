"""`moe_router_dtype` starts in 0.12; mbridge and verl pass it for DeepSeek-V3.

On 0.11 a config that is built with it gets what 0.12 does: the router's logits and the weighting of the experts'
outputs are computed in that precision, and the layer's output has the input's dtype.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, mentions, not_, wrap
from mcompat.engine.fields import Field, add_fields, given
from mcompat.errors import UsageError

CONFIG = "megatron.core.transformer.transformer_config:TransformerConfig"
NAME = "moe_router_dtype"
DTYPES = {"fp32": "float32", "fp64": "float64"}


def check(value: Any) -> None:
    if value not in (None, *DTYPES):
        raise UsageError(f"{NAME} takes None, 'fp32' or 'fp64', not {value!r}")


def score_in_dtype(original: Function) -> Function:
    def gating(self: Any, input: Any) -> Any:
        if (wanted := given(self.config, NAME)) is None:
            return original(self, input)
        import torch

        if self.weight.device != input.device:
            original(self, input)  # which moves a weight that was made on the CPU
        dtype = getattr(torch, DTYPES[wanted])
        return torch.nn.functional.linear(input.to(dtype), self.weight.to(dtype))

    return gating


def restore_dtype(original: Function) -> Function:
    def forward(self: Any, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = original(self, hidden_states, *args, **kwargs)
        if given(self.config, NAME) is None:
            return outputs
        return tuple(None if output is None else output.to(hidden_states.dtype) for output in outputs)

    return forward


def config_lacks_it(_: object) -> bool:
    from megatron.core.transformer.transformer_config import TransformerConfig

    return NAME not in TransformerConfig.__dataclass_fields__


PATCH = Patch(
    id="moe-router-dtype",
    symptom="TypeError: TransformerConfig.__init__() got an unexpected keyword argument 'moe_router_dtype'",
    when={"megatron-core": ">=0.11,<0.12"},
    actions=[
        add_fields(CONFIG, lambda: [Field(NAME, check=check)]),
        wrap("megatron.core.transformer.moe.router:Router.gating", score_in_dtype, needed=not_(mentions(NAME))),
        wrap("megatron.core.transformer.moe.moe_layer:MoELayer.forward", restore_dtype, needed=config_lacks_it),
    ],
    covers=[f"{CONFIG}({NAME})"],
)
