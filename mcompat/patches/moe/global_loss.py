"""`global_aux_loss` starts in 0.15. 0.14 accepts it and adds no loss; earlier releases raise on the first stage alone.

It is refused on every rank when the model is built. The patch can go when 0.15 is the oldest release.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, has_parameter, refuse, wrap
from mcompat.patches.attention._shared import Argument
from mcompat.versions.job import Job

NAME = "global_aux_loss"


def refuse_it(original: Function) -> Function:
    configuration = Argument(original, "config")

    def __init__(*args: Any, **kwargs: Any) -> None:
        config = configuration.get(args, kwargs)
        if NAME in Job(vars(config)).balancing:
            refuse(f"moe_router_load_balancing_type={NAME!r}", since="0.15")
        original(*args, **kwargs)

    return __init__


PATCH = Patch(
    id="global-aux-loss-absent",
    symptom=f"ValueError: Unsupported MoE routing type: {NAME}",
    when={"megatron-core": ">=0.11,<0.15"},
    kind="correction",
    actions=[
        wrap(
            "megatron.core.transformer.transformer_block:TransformerBlock.__init__",
            refuse_it,
            needed=has_parameter("config"),
        )
    ],
)
