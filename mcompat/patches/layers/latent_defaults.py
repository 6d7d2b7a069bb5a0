"""Give `mscale` and `mscale_all_dim` the defaults of 0.14, 1.0 and 0.0. Opt-in: it changes the logits.

To 0.13 both default to 0.707. A value that is passed, or that a subclass declares, stays. Use it together with
`mla-softmax-scale`.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, mentions, wrap

CONFIG = "megatron.core.transformer.transformer_config"


def change_defaults(original: Function) -> Function:
    def __post_init__(self: Any, *args: Any, **kwargs: Any) -> Any:
        from megatron.core.transformer.transformer_config import MLATransformerConfig

        for name, value in (("mscale", 1.0), ("mscale_all_dim", 0.0)):
            # The default is one object; a 0.707 that the program passes is another.
            if vars(self).get(name) is getattr(MLATransformerConfig, name):
                setattr(self, name, value)
        return original(self, *args, **kwargs)

    return __post_init__


PATCH = Patch(
    id="mla-default-scales",
    symptom="MLA logits differ from later releases' when mscale and mscale_all_dim are left out",
    when={"megatron-core": ">=0.11,<0.14"},
    opt_in=True,
    kind="alignment",
    actions=[wrap(f"{CONFIG}:TransformerConfig.__post_init__", change_defaults, confirm=mentions("kv_channels"))],
)
