"""With `apply_rope_fusion`, Megatron leaves out the options that it does not hand to the fused kernel.

| Option | Lost on rows | Lost on packed batches |
|---|---|---|
| YaRN's `mscale` | to 0.15 | to 0.19 |
| `rotary_interleaved` | never | to 0.16 |
| `mla_rotary_interleaved` | never | 0.19 |

Those calls take the unfused path, as they do on later releases.
"""

from __future__ import annotations

import copy
from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, wrap
from mcompat.patches.attention._shared import ROPE_UTILS, Argument
from mcompat.versions import matches

_ID = "fused-rope-options"


def unfuse_where_lossy(original: Function) -> Function:
    rows_lose_scale, packs_lose_order = matches("<0.16"), matches("<0.17")
    latent_order = Argument(original, "mla_rotary_interleaved")

    def lost_option(config: Any, packed: bool, mscale: float, latent: bool | None) -> str | None:
        if mscale != 1.0 and (packed or rows_lose_scale):
            return "mscale"
        if packed and packs_lose_order and config.rotary_interleaved:
            return "rotary_interleaved"
        return "mla_rotary_interleaved" if packed and latent else None

    def apply_rotary_pos_emb(
        t: Any, freqs: Any, config: Any, cu_seqlens: Any = None, mscale: float = 1.0, *args: Any, **kwargs: Any
    ) -> Any:
        if config.apply_rope_fusion:
            latent = latent_order.get((t, freqs, config, cu_seqlens, mscale, *args), kwargs)
            if option := lost_option(config, cu_seqlens is not None, mscale, latent):
                corrected(_ID, f"apply_rope_fusion would ignore {option}")
                config = copy.copy(config)
                config.apply_rope_fusion = False
        return original(t, freqs, config, cu_seqlens, mscale, *args, **kwargs)

    return apply_rotary_pos_emb


PATCH = Patch(
    id=_ID,
    symptom="With YaRN or interleaved rope, apply_rope_fusion=True changes the logits by more than rounding",
    when={"megatron-core": ">=0.11,<0.20"},
    kind="correction",
    actions=[
        wrap(
            f"{ROPE_UTILS}:apply_rotary_pos_emb", unfuse_where_lossy, needed=mentions("fused_apply_rotary_pos_emb_thd")
        )
    ],
)
