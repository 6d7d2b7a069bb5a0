"""Under context parallelism, TransformerEngine notices padding after the last packed sequence.

It looks for padding between sequences only. If just the last one is padded, as in every batch of one sequence, it
divides the unpadded length among the ranks, and that sequence's last tokens get wrong outputs and gradients. The patch
passes `pad_between_seqs=True` for such a batch, as 2.21 concludes by itself. It can go with support for older releases.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, has_parameter, wrap

_ID = "te-padded-last-sequence"
_ATTENTION = "transformer_engine.pytorch.attention.dot_product_attention.dot_product_attention:DotProductAttention"


def _only_last_is_padded(bounds: Any, padded: Any) -> bool:
    if padded is None or bounds is None or padded is bounds:
        return False
    *others, last = (padded != bounds).tolist()
    return bool(last and not any(others))


def notice_padding(original: Function) -> Function:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        undecided = self.cp_group is not None and kwargs.get("pad_between_seqs") is None
        if undecided and _only_last_is_padded(kwargs.get("cu_seqlens_q"), kwargs.get("cu_seqlens_q_padded")):
            corrected(_ID, "TransformerEngine would misplace the tokens of a packed batch's last, padded sequence")
            kwargs["pad_between_seqs"] = True
        return original(self, *args, **kwargs)

    return forward


PATCH = Patch(
    id=_ID,
    symptom="Under context parallelism, a packed batch's last sequence gets other logits than on one rank",
    when={"transformer-engine": ">=2.3,<2.21"},
    kind="correction",
    actions=[wrap(f"{_ATTENTION}.forward", notice_padding, needed=has_parameter("pad_between_seqs"))],
)
