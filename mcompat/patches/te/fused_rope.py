"""`apply_rope_fusion` works on 0.11 and 0.12 with TransformerEngine 2.3 and later.

Those releases look for the fused rope where TransformerEngine kept it up to 2.2, and conclude that it has none. The
patch supplies their two functions over its present `apply_rotary_pos_emb`.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Action, Patch, add, replace
from mcompat.engine.actions import load
from mcompat.patches.attention._shared import ROPE_UTILS


def _supply(name: str) -> list[Action]:
    def make(*_: object) -> Any:
        return load(f"mcompat.patches.te.impl.fused_rope:{name}")

    return [
        add(f"megatron.core.extensions.transformer_engine:{name}", make),
        replace(f"{ROPE_UTILS}:{name}", make, needed=lambda function: function is None),
    ]


PATCH = Patch(
    id="te-fused-rope",
    symptom="ValueError: apply_rope_fusion is not available. Please install TE >= 1.4 or Apex.",
    when={"megatron-core": ">=0.11,<0.13", "transformer-engine": ">=2.3"},
    actions=[*_supply("fused_apply_rotary_pos_emb"), *_supply("fused_apply_rotary_pos_emb_thd")],
)
