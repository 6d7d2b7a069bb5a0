"""Probes look at the real object and say whether it still has the fault."""

from __future__ import annotations

import inspect
from types import CodeType
from typing import Any

from mcompat.engine.patch import Probe
from mcompat.engine.signatures import layers, signature_of
from mcompat.versions.locate import installed


def always(_: object) -> bool:
    """For an action that is right on any release where its target exists."""
    return True


def has_parameter(name: str) -> Probe:
    return lambda function: name in signature_of(function).parameters


def lacks_parameter(*names: str) -> Probe:
    """True if any of `names` is missing."""
    return lambda function: not set(names) <= set(signature_of(function).parameters)


def mentions(name: str) -> Probe:
    """True if the function's own code uses this global, attribute, keyword or string."""

    def within(value: Any) -> bool:
        if isinstance(value, CodeType):
            return name in value.co_names or within(value.co_consts)
        return any(map(within, value)) if isinstance(value, (tuple, frozenset)) else value == name

    def probe(function: Any) -> bool:
        # Another tool's wrapper need not set `__wrapped__`; the function that it holds still has the target's name.
        target = getattr(function, "__name__", None)
        held = (layer for layer in layers(function) if getattr(layer, "__name__", "") == target)
        return any(within(getattr(inspect.unwrap(layer), "__code__", ())) for layer in (function, *held))

    return probe


def package_absent(package: str) -> Probe:
    return lambda _: installed(package) is None


def not_(probe: Probe) -> Probe:
    return lambda value: not probe(value)


def all_of(*probes: Probe) -> Probe:
    return lambda value: all(probe(value) for probe in probes)
