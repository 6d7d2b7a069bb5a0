"""0.17 moved `materialize_only_last_token_logits` from an inference context to the context's `config`.

Setting it in the old place then does nothing, and the model returns the logits of other positions than were asked for.
Both places now mean one setting on every release.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Patch, add, corrected
from mcompat.patches._declare import on
from mcompat.patches.inference._shared import INFERENCE

_FLAG = "materialize_only_last_token_logits"
_BASE = f"{INFERENCE}.contexts.base_context:BaseInferenceContext"


def flag_in_config() -> property:
    def write(context: Any, value: bool) -> None:
        if value != getattr(context.config, _FLAG):
            corrected("last-token-setting", f"setting {_FLAG} on an inference context would do nothing")
        setattr(context.config, _FLAG, value)

    return property(lambda context: getattr(context.config, _FLAG), write)


class _Config:
    """Has no other attribute, so that a setting which would do nothing is an error."""

    __slots__ = ("_context",)

    def __init__(self, context: Any) -> None:
        self._context = context

    @property
    def materialize_only_last_token_logits(self) -> Any:
        return self._context.materialize_only_last_token_logits

    @materialize_only_last_token_logits.setter
    def materialize_only_last_token_logits(self, value: bool) -> None:
        self._context.materialize_only_last_token_logits = value


class ConfigView:
    """Not a property, so that a subclass can still keep a `config` of its own."""

    def __get__(self, context: Any, owner: type) -> Any:
        return self if context is None else _Config(context)


def _keeps_config(base: Any) -> bool:
    return "config" in getattr(getattr(base.__init__, "__code__", None), "co_names", ())


PATCH = Patch(
    id="last-token-setting",
    symptom="context.materialize_only_last_token_logits = False has no effect",
    when=on(">=0.12"),
    kind="correction",
    actions=[
        add(f"{_BASE}.{_FLAG}", flag_in_config, needed=_keeps_config, when=on(">=0.17")),
        add(f"{_BASE}.config", ConfigView, needed=lambda base: not _keeps_config(base), when=on("<0.17")),
    ],
)
