"""mbridge treats every kind of Llama `rope_scaling` as linear, so Llama 3.1 and later get wrong logits.

The "llama3" kind now turns on Megatron's own Llama 3 scaling. The other kinds are the business of
`mbridge-ignored-config`.

It can go when mbridge reads `rope_type`.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, not_, wrap
from mcompat.patches.bridges._targets import MBRIDGE


def read_rope_type(original: Function) -> Function:
    from mcompat.patches.bridges.impl.hf_config import rope_type

    def _get_gptmodel_args(self: Any) -> Any:
        arguments, scaling = original(self), self.hf_config.rope_scaling
        if rope_type(scaling) in ("default", "linear"):
            return arguments
        if rope_type(scaling) != "llama3":
            return {**arguments, "seq_len_interpolation_factor": None}
        corrected(PATCH.id, "Llama 3's rope scaling would be applied as linear scaling")
        arguments.pop("seq_len_interpolation_factor", None)
        return {**arguments, "rope_scaling": True, "rope_scaling_factor": scaling["factor"]}

    return _get_gptmodel_args


PATCH = Patch(
    id="mbridge-llama-rope-scaling",
    symptom="Wrong logits for Llama 3.1 and later",
    when=MBRIDGE,
    kind="correction",
    actions=[
        wrap("mbridge.models.llama:LLaMABridge._get_gptmodel_args", read_rope_type, needed=not_(mentions("llama3")))
    ],
)
