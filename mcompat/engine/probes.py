"""Probes look at the real object and say whether it still has the fault."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from types import CodeType
from typing import Any

from mcompat.engine.patch import Probe
from mcompat.engine.signatures import layers, signature_of
from mcompat.versions.locate import installed


@dataclass(frozen=True)
class Condition:
    """A probe that does not look at the code, and so confirms nothing on an untested release."""

    holds: Probe

    def __call__(self, subject: Any) -> bool:
        return self.holds(subject)


always = Condition(lambda _: True)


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


def imports(name: str) -> Probe:
    """For `around_import`: true if the top level of the module, which has not run yet, uses this module or name."""

    def probe(module: Any) -> bool:
        used = module.__loader__.get_code(module.__name__).co_names
        return any(f"{other}.".startswith(f"{name}.") for other in used)

    return probe


def package_absent(package: str) -> Probe:
    return Condition(lambda _: installed(package) is None)


def _derived(probe: Probe, *parts: Probe) -> Probe:
    return Condition(probe) if all(isinstance(part, Condition) for part in parts) else probe


def not_(probe: Probe) -> Probe:
    return _derived(lambda value: not probe(value), probe)


def all_of(*probes: Probe) -> Probe:
    return _derived(lambda value: all(probe(value) for probe in probes), *probes)
