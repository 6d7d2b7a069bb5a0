"""`DynamicInferenceContext` takes other keywords in every release, and sizes its cache by other rules.

Up to 0.16, another release's keywords are refused, with a list of this one's. The error is still a `TypeError`, for
programs that try one form after another. From 0.17 Megatron's own error names the two configs that replace them.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, has_parameter, refuse, signature_of, wrap
from mcompat.errors import UnsupportedError
from mcompat.patches._declare import on
from mcompat.patches.inference._shared import INFERENCE


class _KeywordError(UnsupportedError, TypeError):
    pass


def name_the_keywords(original: Function) -> Function:
    _, *parameters = signature_of(original).parameters.values()
    names = [parameter.name for parameter in parameters]
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if not takes_any and (unknown := [name for name in kwargs if name not in names]):
            try:
                refuse(f"DynamicInferenceContext({', '.join(unknown)})", why=f"it takes {', '.join(names)}")
            except UnsupportedError as error:
                raise _KeywordError(*error.args) from None
        original(self, *args, **kwargs)

    return __init__


PATCH = Patch(
    id="dynamic-context-keywords",
    symptom="TypeError: DynamicInferenceContext.__init__() got an unexpected keyword argument",
    when=on(">=0.12,<0.17"),
    actions=[
        wrap(
            f"{INFERENCE}.contexts.dynamic_context:DynamicInferenceContext.__init__",
            name_the_keywords,
            needed=has_parameter("buffer_size_gb"),
        )
    ],
)
