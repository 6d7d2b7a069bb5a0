"""From 0.19, `apply_rotary_pos_emb` no longer takes its channel order from `config.multi_latent_attention`.

The order is now `mla_rotary_interleaved`, False by default. Code for multi-latent attention that was written for an
earlier release omits it, and gets a different rotation without an error. With this patch, every call that
omits the keyword follows the config, as it did through 0.18. Megatron's latent attention always passes it; its plain
attention does not, so such a layer under a latent config also rotates as on 0.18.

Opt-in, because code written for 0.19 may omit the keyword and mean False, and the two calls look the same.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, has_parameter, wrap
from mcompat.patches.attention._shared import Argument

_KEYWORD = "mla_rotary_interleaved"


def follow_config(original: Function) -> Function:
    configuration, flag = Argument(original, "config"), Argument(original, _KEYWORD)

    def apply_rotary_pos_emb(*args: Any, **kwargs: Any) -> Any:
        omitted = _KEYWORD not in kwargs and len(args) <= flag.index
        if omitted and configuration.get(args, kwargs).multi_latent_attention:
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
