"""Warn, once each, of the [differences in numbers](differences.md) that touch this run and that no patch removes here.

The warning comes when a model is built, or at its first call if the difference depends on the batch. It says what
differs, by how much, and what removes it. The patch changes no number; turn it off to silence these warnings.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, has_parameter, wrap


def tell_after(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        from mcompat.patches.config.impl import telling

        original(self, *args, **kwargs)
        telling.of_model(self)

    return __init__


PATCH = Patch(
    id="warn-of-differences",
    symptom="The same job gives other numbers on another release, with no message",
    when={"megatron-core": ">=0.11"},
    actions=[
        wrap(f"megatron.core.{target}.__init__", tell_after, needed=has_parameter("config"))
        for target in (
            "models.common.language_module.language_module:LanguageModule",
            "transformer.transformer_block:TransformerBlock",
        )
    ],
)
