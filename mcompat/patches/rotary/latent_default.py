"""From 0.19, `apply_rotary_pos_emb` no longer takes its channel order from `config.multi_latent_attention`.

The order is now `mla_rotary_interleaved`, False by default. Code for multi-latent attention that was written for an
earlier release omits it, and gets a different rotation without an error. With this patch, a call from outside
megatron-core that omits the keyword follows the config, as it did through 0.18.

Opt-in, because code written for 0.19 may omit the keyword and mean False, and the two calls look the same.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from mcompat.engine import Function, Patch, has_parameter, wrap
from mcompat.patches.attention._shared import Argument

_KEYWORD = "mla_rotary_interleaved"


def _called_by_megatron() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("mcompat."):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__", "").startswith("megatron.core.")


def follow_config(original: Function) -> Function:
    configuration, flag = Argument(original, "config"), Argument(original, _KEYWORD)

    def apply_rotary_pos_emb(*args: Any, **kwargs: Any) -> Any:
        omitted = _KEYWORD not in kwargs and len(args) <= flag.index
        if omitted and configuration.get(args, kwargs).multi_latent_attention and not _called_by_megatron():
            kwargs[_KEYWORD] = True
        return original(*args, **kwargs)

    return apply_rotary_pos_emb


PATCH = Patch(
    id="apply-rotary-mla-default",
    symptom="A framework's own multi-latent attention gives different numbers from 0.19, without an error",
    when={"megatron-core": ">=0.19"},
    opt_in=True,
    kind="alignment",
    actions=[
        wrap(
            "megatron.core.models.common.embeddings.rope_utils:apply_rotary_pos_emb",
            follow_config,
            needed=has_parameter(_KEYWORD),
        )
    ],
)
