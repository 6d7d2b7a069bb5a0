"""0.11's router mishandles half precision in two ways.

`Float16Module` rounds the expert bias to bf16 with the weights, after which an update of 0.001 is lost once the bias
reaches 0.5. It is kept in fp32, as on 0.12. And `moe_input_jitter_eps` turns the input into fp32, which the gate
rejects; the input keeps its type. The patch can go with support for 0.11.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, not_, wrap

ID = "router-half-precision"
ROUTER = "megatron.core.transformer.moe.router:TopKRouter"


def widen_the_bias(original: Function) -> Function:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.expert_bias is not None and self.expert_bias.element_size() < 4:
            corrected(ID, "updates of the expert bias would be rounded to half precision, or lost")
            self.expert_bias.data = self.expert_bias.data.float()
        return original(self, *args, **kwargs)

    return forward


def keep_the_type(original: Function) -> Function:
    def apply_input_jitter(self: Any, input: Any) -> Any:
        import torch

        jittered = original(self, input)
        return jittered if torch.is_autocast_enabled() else jittered.to(input.dtype)

    return apply_input_jitter


PATCH = Patch(
    id=ID,
    symptom="In bf16 the expert bias stops moving",
    when={"megatron-core": ">=0.11,<0.12"},
    kind="correction",
    actions=[
        wrap(f"{ROUTER}.forward", widen_the_bias, needed=not_(mentions("_maintain_float32_expert_bias"))),
        wrap(f"{ROUTER}.apply_input_jitter", keep_the_type, needed=not_(mentions("dtype"))),
    ],
)
