"""Score the experts as 0.21 does, for the balancing losses and for routing by groups. Opt-in: it changes the numbers.

The balancing losses count each token's best experts by their plain scores. 0.11 and 0.12 count the experts actually
chosen, after the expert bias, the groups and, for `seq_aux_loss`, the capacity. 0.11 also takes the softmax where the
router uses a sigmoid, and 0.12 does not normalise a sigmoid with one expert a token. To 0.16 the sigmoid is taken in
the logits' precision and not in fp32.

0.11 ranks a group of experts by its best two, and later releases by its best `topk // group_topk`.
"""

from __future__ import annotations

import functools
from typing import Any

from mcompat.engine import Function, Patch, has_parameter, mentions, not_, wrap
from mcompat.patches import _shadow
from mcompat.patches._declare import on

ROUTER = "megatron.core.transformer.moe.router:TopKRouter"
UTILS = "megatron.core.transformer.moe.moe_utils"


def count_plain_choices(original: Function) -> Function:
    def balancing(self: Any, logits: Any, *args: Any, **kwargs: Any) -> Any:
        attach = self.apply_load_balancing_loss

        def rescored(activation: Any, load_balancing_loss_func: Any) -> Any:
            import torch

            scores = load_balancing_loss_func.keywords["probs"]
            if self.score_function == "sigmoid":
                scores = logits.float().sigmoid()
                scores = scores / (scores.sum(-1, keepdim=True) + 1e-20)
            best = torch.zeros_like(scores, dtype=torch.bool).scatter(1, scores.topk(self.topk).indices, True)
            by_token = "routing_map" in load_balancing_loss_func.keywords
            counts = {"routing_map": best} if by_token else {"tokens_per_expert": best.sum(0)}
            return attach(activation, functools.partial(load_balancing_loss_func, probs=scores, **counts))

        with _shadow.attribute(self, "apply_load_balancing_loss", rescored):
            return original(self, logits, *args, **kwargs)

    return balancing


def sigmoid_in_fp32(original: Function) -> Function:
    def compute_routing_scores_for_aux_loss(
        logits: Any, topk: int, score_function: str, *args: Any, **kwargs: Any
    ) -> Any:
        widen = score_function == "sigmoid" and not (args[0] if args else kwargs.get("fused"))
        return original(logits.float() if widen else logits, topk, score_function, *args, **kwargs)

    return compute_routing_scores_for_aux_loss


def rank_groups_by_their_share(original: Function) -> Function:
    def group_limited_topk(
        scores: Any, topk: int, num_tokens: int, num_experts: int, num_groups: int, group_topk: int
    ) -> Any:
        if topk // group_topk == 2:
            return original(scores, topk, num_tokens, num_experts, num_groups, group_topk)
        groups = scores.unflatten(1, (num_groups, -1))
        best = groups.topk(topk // group_topk).values.sum(-1).topk(group_topk).indices
        others = groups.new_ones(num_tokens, num_groups).scatter(1, best, 0).bool()
        return tuple(groups.masked_fill(others[..., None], float("-inf")).flatten(1).topk(topk))

    return group_limited_topk


PATCH = Patch(
    id="moe-scores",
    symptom="The balancing loss, or the choice among groups of experts, differs from later releases'",
    when=on(">=0.11,<0.17"),
    opt_in=True,
    kind="alignment",
    actions=[
        *(
            wrap(f"{ROUTER}.{kind}_load_balancing", count_plain_choices, needed=mentions("partial"), when=on("<0.14"))
            for kind in ("aux_loss", "seq_aux_loss")
        ),
        wrap(
            f"{UTILS}:compute_routing_scores_for_aux_loss",
            sigmoid_in_fp32,
            needed=not_(mentions("float")),
            when=on(">=0.14"),
        ),
        wrap(
            f"{UTILS}:group_limited_topk",
            rank_groups_by_their_share,
            needed=has_parameter("group_topk"),
            when=on("<0.12"),
        ),
    ],
)
