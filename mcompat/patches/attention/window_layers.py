"""`window_attn_skip_freq`, which leaves some layers without the sliding window, starts in 0.15.

On earlier releases those layers are built as if `window_size` were None. Layers are counted over the whole model, as
on 0.15. The window itself still needs TransformerEngine's layer spec there.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, has_parameter, wrap
from mcompat.engine.fields import Field, add_fields
from mcompat.patches._declare import on
from mcompat.patches._shadow import attribute
from mcompat.patches.attention._shared import Argument
from mcompat.versions import matches

CONFIG = "megatron.core.transformer.transformer_config:TransformerConfig"
NAME = "window_attn_skip_freq"


def choose_by_layer(original: Function) -> Function:
    configuration, number = Argument(original, "config"), Argument(original, "layer_number")

    def __init__(*args: Any, **kwargs: Any) -> None:
        config = configuration.get(args, kwargs)
        if getattr(config, NAME, None) is None or NAME in type(config).__dataclass_fields__:
            original(*args, **kwargs)
            return
        from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

        from mcompat.patches.attention.impl.windows import is_layer_window_attention

        # Before 0.13 the attention is given its number within the pipeline stage.
        place = number.get(args, kwargs) + (get_transformer_layer_offset(config) if matches("<0.13") else 0)
        slides = is_layer_window_attention(config.window_size, getattr(config, NAME), place)
        with attribute(config, "window_size", config.window_size if slides else None), attribute(config, NAME, None):
            original(*args, **kwargs)
        args[0].mcompat_place = place

    return __init__


PATCH = Patch(
    id="window-by-layer",
    symptom=f"TypeError: TransformerConfig.__init__() got an unexpected keyword argument '{NAME}'",
    when=on(">=0.11,<0.15"),
    actions=[
        add_fields(CONFIG, lambda: [Field(NAME, readable=True)]),
        wrap(
            "megatron.core.transformer.attention:Attention.__init__",
            choose_by_layer,
            confirm=has_parameter("layer_number"),
        ),
    ],
    covers=[f"{CONFIG}({NAME})", f"{CONFIG}.{NAME}"],
)
