"""On 0.11, tokens get other tokens' expert outputs when experts are split by both expert and tensor parallelism.

Without `moe_permute_fusion`, the all-to-all dispatcher keeps its counts of tokens with an axis for each kind of rank,
and transposes the two when it sorts the outputs back. The loss and every gradient are wrong, **without an error**. The
patch joins the two axes, as 0.12 does.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, wrap
from mcompat.patches._declare import on

_COUNTS = "num_global_tokens_per_local_expert"


def join_rank_axes(original: Function) -> Function:
    def preprocess(self: Any, *args: Any, **kwargs: Any) -> Any:
        result, counts = original(self, *args, **kwargs), getattr(self, _COUNTS, None)
        if counts is not None and counts.dim() == 3 and min(self.tp_size, self.ep_size) > 1:
            corrected(PATCH.id, "the experts' outputs would go back to the wrong tokens")
            setattr(self, _COUNTS, counts.flatten(0, 1))
        return result

    return preprocess


PATCH = Patch(
    id="moe-dispatch-order",
    symptom="With expert and tensor parallelism together, the loss is not that of one rank",
    when=on(">=0.11,<0.12"),
    kind="correction",
    actions=[
        wrap(
            "megatron.core.transformer.moe.token_dispatcher:MoEAlltoAllTokenDispatcher.preprocess",
            join_rank_axes,
            needed=mentions(_COUNTS),
        )
    ],
)
