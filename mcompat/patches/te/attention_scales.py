"""A checkpoint holds the FP8 scales of the attention itself.

From 0.15, Megatron leaves the attention's `_extra_state` out unless the softmax is learnable. With
`fp8_dot_product_attention` and delayed scaling that state holds scales, so a resumed run starts them from 1 again. The
patch saves and loads it for such models, under the key that earlier releases use.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any

from mcompat.engine import Function, Journal, Patch, corrected, custom
from mcompat.engine.actions import install_wrapper
from mcompat.patches.te._targets import EXTENSION, is_real

_ID = "te-attention-scales"


def keep_scales(original: Function) -> Function:
    def sharded_state_dict(self: Any, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        from megatron.core.transformer.utils import make_sharded_object_for_checkpoint

        state, config, key = original(self, prefix, sharded_offsets, metadata), self.config, f"{prefix}_extra_state"
        in_fp8 = config.fp8 and (config.fp8_dot_product_attention or config.fp8_multi_head_attention)
        if in_fp8 and config.fp8_recipe == "delayed" and key not in state:
            corrected(_ID, "the attention's FP8 scales would be left out of the checkpoint")
            state[key] = make_sharded_object_for_checkpoint(self.get_extra_state(), key, sharded_offsets)
        return state

    return sharded_state_dict


def install(extension: ModuleType, journal: Journal) -> None:
    install_wrapper(journal, extension.TEDotProductAttention, "sharded_state_dict", keep_scales)


PATCH = Patch(
    id=_ID,
    symptom="With fp8_dot_product_attention, a resumed run leaves the uninterrupted one at its first step",
    when={"megatron-core": ">=0.15", "transformer-engine": ">=2"},
    kind="correction",
    actions=[custom(EXTENSION, install, needed=is_real)],
)
