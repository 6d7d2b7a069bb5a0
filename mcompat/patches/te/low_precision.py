"""`fp8` and `fp4` take effect only in TransformerEngine's layers. Elsewhere Megatron accepts and ignores them.

Without TransformerEngine, building a model with either is refused. With it, a block that has none of its layers gets
one warning, since another part of the model may have them.

It can go when Megatron checks this itself.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, has_parameter, refuse, warn_once, wrap
from mcompat.patches.attention._shared import Argument
from mcompat.versions import installed


def _is_te_layer(module: Any) -> bool:
    return any(base.__name__ == "TransformerEngineBaseModule" for base in type(module).__mro__)


def check_format(original: Function) -> Function:
    configuration = Argument(original, "config")

    def __init__(*args: Any, **kwargs: Any) -> None:
        block, config = args[0], configuration.get(args, kwargs)
        asked = ", ".join(f"{name}={value!r}" for name in ("fp8", "fp4") if (value := getattr(config, name, None)))
        if asked and not installed("transformer-engine"):
            why = "the model would run unquantized. Leave the option out, or install TransformerEngine and use a GPU"
            refuse(f"{asked} without TransformerEngine", why=why)
        original(*args, **kwargs)
        if asked and len(block.layers) and not any(map(_is_te_layer, block.modules())):
            warn_once(f"{asked} has no effect on a transformer block that has none of TransformerEngine's layers")

    return __init__


PATCH = Patch(
    id="low-precision-needs-te",
    symptom="A model built with fp8='hybrid' gives the numbers of one built without",
    when={"megatron-core": ">=0.11"},
    kind="correction",
    actions=[
        wrap(
            "megatron.core.transformer.transformer_block:TransformerBlock.__init__",
            check_format,
            needed=has_parameter("config"),
        )
    ],
)
