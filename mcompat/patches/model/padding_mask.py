"""`GPTModel.forward` takes `padding_mask` from 0.16.

The mask keeps padding out of an MoE router's auxiliary loss, z-loss and expert bias, and does nothing else. On
earlier releases it is accepted wherever it cannot matter: a dense model, a router with none of the three, a pass
without gradients, or a mask that marks no token. Otherwise it is refused. A pipeline schedule runs to its end
first, so that every stage that is given the mask raises, and none is left waiting for another.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from mcompat.engine import Function, Patch, has_parameter, lacks_parameter, refuse, wrap
from mcompat.errors import UnsupportedError
from mcompat.patches._shadow import setting

FORWARD = "megatron.core.models.gpt.gpt_model:GPTModel.forward"
PIPELINES = "megatron.core.pipeline_parallel.schedules:forward_backward_pipelining_{}_interleaving"

_postponed: ContextVar[list[UnsupportedError] | None] = ContextVar("postponed", default=None)


def _router_statistics(config: Any) -> list[str]:
    """The config fields that turn on something which counts tokens."""
    if not config.num_moe_experts:
        return []
    coefficients = config.moe_aux_loss_coeff
    in_use = {
        "moe_aux_loss_coeff": any(coefficients) if isinstance(coefficients, (list, tuple)) else coefficients,
        "moe_z_loss_coeff": config.moe_z_loss_coeff,
        "moe_router_enable_expert_bias": config.moe_router_enable_expert_bias,
    }
    return [name for name, value in in_use.items() if value]


def accept_padding_mask(original: Function) -> Function:
    def forward(self: Any, *args: Any, padding_mask: Any = None, **kwargs: Any) -> Any:
        if padding_mask is not None and (fields := _router_statistics(self.config)):
            import torch

            if torch.is_grad_enabled() and padding_mask.any():
                why = f"its router would count the padding towards {' and '.join(fields)}"
                try:
                    refuse(f"{type(self).__name__}.forward(padding_mask=...)", since="0.16", why=why)
                except UnsupportedError as refusal:
                    if (postponed := _postponed.get()) is None:
                        raise
                    postponed.append(refusal)
        return original(self, *args, **kwargs)

    return forward


def refuse_at_the_end(original: Function) -> Function:
    def schedule(*args: Any, **kwargs: Any) -> Any:
        refusals: list[UnsupportedError] = []
        with setting(_postponed, refusals):
            result = original(*args, **kwargs)
        if refusals:
            raise refusals[0]
        return result

    return schedule


PATCH = Patch(
    id="forward-padding-mask",
    symptom="TypeError: GPTModel.forward() got an unexpected keyword argument 'padding_mask'",
    when={"megatron-core": ">=0.11,<0.16"},
    actions=[
        wrap(FORWARD, accept_padding_mask, needed=lacks_parameter("padding_mask")),
        *(
            wrap(PIPELINES.format(kind), refuse_at_the_end, needed=has_parameter("forward_step_func"))
            for kind in ("with", "without")
        ),
    ],
    refuses=[f"{FORWARD}(padding_mask)"],
)
