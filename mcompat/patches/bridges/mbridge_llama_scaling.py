"""mbridge treats every kind of Llama `rope_scaling` as linear, so Llama 3.1 and later get wrong logits.

The "llama3" kind now turns on Megatron's own Llama 3 scaling. Megatron fixes all of its constants but the factor, so
other values are refused, as are the kinds that are neither "llama3" nor linear.

It can go when mbridge reads `rope_type`.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, not_, refuse, wrap
from mcompat.patches.bridges._targets import MBRIDGE

_FIXED = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def read_rope_type(original: Function) -> Function:
    from mcompat.patches.bridges.impl.hf_config import rope_type

    def _get_gptmodel_args(self: Any) -> Any:
        arguments, scaling = original(self), self.hf_config.rope_scaling
        if rope_type(scaling) in ("default", "linear"):
            return arguments
        if rope_type(scaling) != "llama3" or any(scaling.get(key, value) != value for key, value in _FIXED.items()):
            refuse(f"Llama with rope_scaling={scaling}", why="it would be applied as linear scaling", package="mbridge")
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
