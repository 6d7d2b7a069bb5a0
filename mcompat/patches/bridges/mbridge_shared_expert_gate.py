"""mbridge builds Qwen2-MoE's shared expert without its gate, and so gives wrong logits without an error.

The gate is now on, and its weight is loaded and exported. A `moe_shared_expert_gate` that the user sets still wins.
Before megatron-core 0.16 this needs `shared-expert-gate`.

It can go when mbridge turns the gate on.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, wrap
from mcompat.patches.bridges._targets import LLM_BRIDGE, MBRIDGE


def turn_on_gate(original: Function) -> Function:
    def _build_base_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(self.hf_config, "model_type", None) == "qwen2_moe":
            if "moe_shared_expert_gate" not in {**kwargs, **self.extra_args}:
                corrected(PATCH.id, "the shared expert would have no gate")
            kwargs.setdefault("moe_shared_expert_gate", True)
        return original(self, *args, **kwargs)

    return _build_base_config


PATCH = Patch(
    id="mbridge-shared-expert-gate",
    symptom="Wrong logits for Qwen2-MoE",
    when=MBRIDGE,
    kind="correction",
    actions=[wrap(f"{LLM_BRIDGE}._build_base_config", turn_on_gate, confirm=mentions("extra_args"))],
)
