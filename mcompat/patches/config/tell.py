"""Warn, once each, of the [differences in numbers](differences.md) that touch this run and that no patch removes here.

The warning comes when a model is built, or at its first call if the difference depends on the batch. It says what
differs, by how much, and what removes it. The patch changes no number; turn it off to silence these warnings.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, has_parameter, wrap
from mcompat.patches._declare import on
from mcompat.patches.training import null_tokenizer
from mcompat.versions.table import CORE


def tell_after(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        from mcompat.patches.config.impl import telling

        original(self, *args, **kwargs)
        telling.of_model(self)

    return __init__


def tell_of_the_tokenizer(original: Function) -> Function:
    def __init__(*args: Any, **kwargs: Any) -> None:
        from mcompat.patches.config.impl import telling

        original(*args, **kwargs)
        telling.of_options({"tokenizer_type": "NullTokenizer"})

    return __init__


_MODELS = (
    "megatron.core.models.common.language_module.language_module:LanguageModule",
    "megatron.core.transformer.transformer_block:TransformerBlock",
)
PATCH = Patch(
    id="warn-of-differences",
    symptom="The same job gives other numbers on another release, with no message",
    when={"megatron-core": ">=0.11"},
    actions=[
        *(wrap(f"{target}.__init__", tell_after, needed=has_parameter("config")) for target in _MODELS),
        *(
            wrap(
                action.target,
                tell_of_the_tokenizer,
                needed=has_parameter("vocab_size"),
                when=on(f"<0.18,{action.when[CORE]}"),
            )
            for action in null_tokenizer.PATCH.actions
        ),
    ],
)
