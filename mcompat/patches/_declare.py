"""Shorthand for declarations. Module names are relative to `megatron.core`.

A source is written "subject.file" and means that file of the subject's `impl/`. It loads inside Megatron's own
import, so it imports Megatron only when a function is called.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

from mcompat.engine import Action, Function, add, lacks_parameter, provide_module, refuse, signature_of, wrap
from mcompat.engine.actions import load
from mcompat.versions import matches


def _impl(source: str, name: str) -> str:
    return "mcompat.patches.{}.impl.{}:{}".format(*source.split("."), name)


def on(range_: str) -> dict[str, str]:
    return {"megatron-core": range_}


def backport(module: str, names: str, source: str, range_: str = "") -> list[Action]:
    """Add each of the space-separated `names` to `module`, from `source`."""

    def one(name: str) -> Action:
        return add(f"megatron.core.{module}:{name}", lambda: load(_impl(source, name)), when=on(range_))

    return [one(name) for name in names.split()]


def backported_module(module: str, sources: Mapping[str, str], range_: str = "", after: str | None = None) -> Action:
    """Supply `module`. `sources` gives the space-separated names to take from each source."""
    names = {name: _impl(source, name) for source, names in sources.items() for name in names.split()}
    return provide_module(f"megatron.core.{module}", names, when=on(range_), after=after and f"megatron.core.{after}")


def names_in(module: str, names: str) -> list[str]:
    """For `covers`."""
    return [f"megatron.core.{module}:{name}" for name in names.split()]


def by_position(target: str, start: int, *names: str) -> str:
    """For `covers`: from position `start` on, not counting `self`, the function also takes these arguments."""
    return f"{target}({start}: {', '.join(f'{name}=' for name in names)})"


def kept_from_overrides(method: str, *keywords: str) -> list[str]:
    """For `covers` and `refuses`: a framework's own `method` need not take these keywords of Megatron's call."""
    return [f"*.{method}(-> {keyword})" for keyword in keywords]


class _Anything:
    def __contains__(self, value: object) -> bool:
        return True


ANY = _Anything()


@dataclass(frozen=True)
class Neutral:
    """The values at which a keyword changes nothing, and the releases that take any other."""

    values: Container[Any]
    since: str | None = None
    until: str | None = None

    def is_supported(self) -> bool:
        return matches(f">={self.since or 0}") and (self.until is None or matches(f"<={self.until}.999"))


def drop_neutral(target: str, keywords: Mapping[str, Neutral], range_: str = "") -> Action:
    """Accept those of `keywords` that `target` lacks, at their neutral values.

    The signature does not show them: a framework that finds one there would go on to pass a real value.
    """
    name = target.partition(":")[2].removesuffix(".__init__")

    def make(original: Function) -> Function:
        parameters = signature_of(original).parameters
        lacking = keywords.keys() - parameters.keys()
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            # Another tool's wrapper hides what the release takes.
            lacking = {keyword for keyword in lacking if not keywords[keyword].is_supported()}

        def function(*args: Any, **kwargs: Any) -> Any:
            for keyword in lacking & kwargs.keys():
                value, neutral = kwargs.pop(keyword), keywords[keyword]
                if value not in neutral.values:
                    shown = repr(value) if isinstance(value, (int, str, list)) else "..."
                    refuse(f"{name}({keyword}={shown})", since=neutral.since, until=neutral.until)
            return original(*args, **kwargs)

        return function

    return wrap(target, make, needed=lacks_parameter(*keywords), when=on(range_))
