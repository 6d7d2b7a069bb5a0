"""`TopKRouter.forward` and `routing` take `padding_mask` from 0.16, and `input_ids` and `packed_seq_params` from 0.20.

Older releases take None for them and refuse anything else, since each changes the routes or the balancing losses.
"""

from __future__ import annotations

from mcompat.engine import Patch
from mcompat.patches._declare import Neutral, drop_neutral, on

TARGETS = [f"megatron.core.transformer.moe.router:TopKRouter.{method}" for method in ("forward", "routing")]
KEYWORDS = {
    "padding_mask": Neutral((None,), since="0.16"),
    "input_ids": Neutral((None,), since="0.20"),
    "packed_seq_params": Neutral((None,), since="0.20"),
}

PATCH = Patch(
    id="router-keywords",
    symptom="TypeError: TopKRouter.routing() got an unexpected keyword argument 'padding_mask'",
    when=on(">=0.11,<0.20"),
    actions=[drop_neutral(target, KEYWORDS) for target in TARGETS],
    refuses=[f"{target}({keyword})" for target in TARGETS for keyword in KEYWORDS],
)
