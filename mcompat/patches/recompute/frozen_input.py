"""With a frozen embedding, as under LoRA, fully recomputed layers get no gradient, on every release.

The recomputation runs backwards only if its input needs a gradient, so the block's input is made to need one. A
framework that does the same leaves the patch nothing to do. It can go when Megatron's checkpoint looks at parameters.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, wrap
from mcompat.patches.attention._shared import Argument

ID = "recompute-frozen-input"


def need_a_gradient(original: Function) -> Function:
    states = Argument(original, "hidden_states")

    def forward(*args: Any, **kwargs: Any) -> Any:
        self = args[0]
        if self.config.recompute_granularity != "full" or not self.training:
            return original(*args, **kwargs)
        import torch

        given = states.get(args, kwargs)
        is_cut_off = torch.is_tensor(given) and not given.requires_grad and torch.is_grad_enabled()
        if is_cut_off and self.pre_process and any(parameter.requires_grad for parameter in self.layers.parameters()):
            corrected(ID, "the recomputed layers above a frozen embedding would get no gradient")
            args = states.set(args, kwargs, given.detach().requires_grad_())
        return original(*args, **kwargs)

    return forward


PATCH = Patch(
    id=ID,
    symptom="With full recomputation and a frozen embedding, the layers' gradients are zero",
    when={"megatron-core": ">=0.11"},
    kind="correction",
    actions=[
        wrap(
            "megatron.core.transformer.transformer_block:TransformerBlock.forward",
            need_a_gradient,
            needed=mentions("recompute_granularity"),
        )
    ],
)
