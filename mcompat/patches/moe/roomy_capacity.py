"""To 0.15, an expert capacity above the number of tokens raises, as a large factor or a short batch makes it.

No token can be dropped then, and none is, as on 0.16. With `moe_pad_expert_input_to_capacity` it still raises. The
patch can go when 0.16 is the oldest release.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, mentions, wrap
from mcompat.patches._declare import on
from mcompat.patches.attention._shared import Argument

UTILS = "megatron.core.transformer.moe.moe_utils"


def limit_to_the_tokens(original: Function) -> Function:
    factor, pads = Argument(original, "capacity_factor"), Argument(original, "pad_to_capacity")
    scores = [Argument(original, name) for name in ("logits", "routing_probs")]
    top_k = [Argument(original, name) for name in ("topk", "router_topk")]

    def drop(*args: Any, **kwargs: Any) -> Any:
        if (given := factor.get(args, kwargs)) is not None and not pads.get(args, kwargs):
            matrix, k = (
                next(v for each in pair if (v := each.get(args, kwargs)) is not None) for pair in (scores, top_k)
            )
            tokens, experts = matrix.shape
            if tokens and given * k >= experts:  # the capacity is rounded up, so half a token less gives all of them
                args = factor.set(args, kwargs, (tokens - 0.5) * experts / (tokens * k))
        return original(*args, **kwargs)

    return drop


PATCH = Patch(
    id="moe-capacity-above-tokens",
    symptom="RuntimeError: selected index k out of range",
    when=on(">=0.11,<0.16"),
    actions=[
        wrap(f"{UTILS}:{name}", limit_to_the_tokens, needed=mentions("get_capacity"), when=on(releases))
        for name, releases in (("topk_softmax_with_capacity", "<0.14"), ("apply_router_token_dropping", ">=0.14"))
    ],
)
