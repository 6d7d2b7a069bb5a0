"""Scale MLA's attention on 0.11 to 0.13 as later releases and transformers do. Opt-in: it changes the logits.

They derive the softmax scale from `mscale_all_dim`, where the older releases use `mscale`. It makes no difference
when the two are equal. The defaults of the two fields also changed in 0.14, and are left alone: pass both.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, mentions, wrap

MODULE = "megatron.core.transformer.multi_latent_attention"


def scale_by_all_dim(original: Function) -> Function:
    def __init__(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        from megatron.core.transformer import multi_latent_attention as module

        # This module's copy of the name serves the softmax scale alone; the rotary table has its own.
        scale = module._yarn_get_mscale
        module._yarn_get_mscale = lambda factor, _: scale(factor, config.mscale_all_dim)
        try:
            original(self, config, *args, **kwargs)
        finally:
            module._yarn_get_mscale = scale

    return __init__


PATCH = Patch(
    id="mla-softmax-scale",
    symptom="MLA logits differ from transformers' when mscale and mscale_all_dim differ",
    when={"megatron-core": ">=0.11,<0.14"},
    opt_in=True,
    kind="alignment",
    actions=[wrap(f"{MODULE}:MultiLatentAttention.__init__", scale_by_all_dim, confirm=mentions("_yarn_get_mscale"))],
)
