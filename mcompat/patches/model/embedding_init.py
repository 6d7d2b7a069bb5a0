"""`embedding_init_method` and `embedding_init_method_std` start in 0.14; before, the embeddings use `init_method`.

A config that is built with either gets what 0.14 does: the word, position and token-type embeddings are drawn with it.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, mentions, not_, wrap
from mcompat.engine.fields import Field, add_fields, given
from mcompat.patches._declare import on
from mcompat.patches._shadow import attribute
from mcompat.patches.attention._shared import Argument

CONFIG = "megatron.core.transformer.transformer_config:TransformerConfig"
METHOD, STD = "embedding_init_method", "embedding_init_method_std"


def draw_as_asked(original: Function) -> Function:
    configuration = Argument(original, "config")

    def __init__(*args: Any, **kwargs: Any) -> None:
        from megatron.core.utils import init_method_normal

        config = configuration.get(args, kwargs)
        method, std = given(config, METHOD), given(config, STD)
        if method is None and std is not None and std != config.init_method_std:
            method = init_method_normal(std)
        with attribute(config, "init_method", method or config.init_method):
            original(*args, **kwargs)

    return __init__


PATCH = Patch(
    id="embedding-init-method",
    symptom=f"TypeError: TransformerConfig.__init__() got an unexpected keyword argument '{STD}'",
    when=on(">=0.11,<0.14"),
    actions=[
        add_fields(CONFIG, lambda: [Field(METHOD), Field(STD)]),
        wrap(
            "megatron.core.models.common.embeddings.language_model_embedding:LanguageModelEmbedding.__init__",
            draw_as_asked,
            needed=not_(mentions(METHOD)),
        ),
    ],
    covers=[f"{CONFIG}({METHOD})", f"{CONFIG}({STD})"],
)
