"""Compute the plain Python that version checks are made of. Nothing from the scanned code is ever run."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from mcompat.scan.terms import Class, Function, Module
from mcompat.scan.values import UNDECIDED, Foreign, Known, Maybe, Problem, Value

_OPERATORS: dict[str, Callable[..., Any]] = {
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "Is": operator.is_,
    "IsNot": operator.is_not,
    "In": lambda item, container: item in container,
    "NotIn": lambda item, container: item not in container,
    "USub": operator.neg,
    "Subscript": operator.getitem,
    "Slice": slice,
    "Tuple": lambda *items: items,
    "List": lambda *items: list(items),
    "Set": lambda *items: set(items),
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"builtins.{f.__name__}": f for f in (bool, int, float, str, tuple, list, set, frozenset)},
    "builtins.len": len,
    "builtins.map": lambda function, items: list(map(function, items)),
    "packaging.specifiers.SpecifierSet": SpecifierSet,
    **dict.fromkeys(["packaging.version.parse", "packaging.version.Version", "pkg_resources.parse_version"], Version),
}
_DATA = ("major", "minor", "micro", "release", "base_version", "public", "parameters")
_METHODS = ("split", "partition", "startswith", "strip", "join", "keys", "get", "contains")


def varies(value: Value) -> bool:
    return value is UNDECIDED or (isinstance(value, Known) and value.varies)


def is_version(value: Value) -> bool:
    return isinstance(value, Known) and value.varies and isinstance(value.value, (str, Version))


def truth(value: Value) -> Value:
    """`Known` true or false, `UNDECIDED`, or None if the release has no say."""
    if isinstance(value, (Module, Class, Function)):
        return Known(True, varies=True)
    if isinstance(value, Known) and value.varies:
        return Known(bool(value.value), varies=True)
    return value if value is UNDECIDED else None


def signature(names: Sequence[str]) -> Known:
    return Known(SimpleNamespace(parameters=dict.fromkeys(names, True)), varies=True)


def attribute(known: Known, name: str) -> Value:
    if name in _DATA + _METHODS and hasattr(known.value, name):
        return Known(getattr(known.value, name), known.varies)
    return UNDECIDED if known.varies else None


def call(function: Foreign | Known, arguments: Sequence[Value]) -> Value:
    if isinstance(function, Known):
        return _apply(lambda method, *rest: method(*rest), [function, *arguments])
    if function.name in _FUNCTIONS:
        given = [Known(int) if argument == Foreign("builtins.int") else argument for argument in arguments]
        return _apply(_FUNCTIONS[function.name], given)
    return UNDECIDED if any(is_version(value) or value is UNDECIDED for value in arguments) else None


def operate(name: str, operands: Sequence[Value]) -> Value:
    if name in ("And", "Or"):
        decisive, truths = Known(name == "Or", varies=True), [truth(operand) for operand in operands]
        return next((value for value in (decisive, UNDECIDED, None) if value in truths), truths[0])
    if name == "Not":
        value = truth(operands[0])
        return Known(not value.value, varies=True) if isinstance(value, Known) else value
    if name in ("Is", "IsNot") and isinstance(operands[0], (Module, Class, Function)) and operands[1] == Known(None):
        return Known(name == "IsNot", varies=True)
    if name in _OPERATORS:
        return _apply(_OPERATORS[name], operands)
    return UNDECIDED if any(map(varies, operands)) else None


def _apply(function: Callable[..., Any], operands: Sequence[Value]) -> Value:
    depends = any(map(varies, operands))
    known = [operand.value for operand in operands if isinstance(operand, Known)]
    if len(known) == len(operands):
        try:
            return Known(function(*known), depends)
        except (TypeError, ValueError, LookupError, AttributeError, OverflowError):
            pass
    return UNDECIDED if depends else None


def merge(then: Value, otherwise: Value, test: Value) -> Value:
    """The value after a branch that the release does not settle."""
    if then == otherwise:
        return then
    if varies(then) or varies(otherwise) or test is UNDECIDED:
        return UNDECIDED if isinstance(then, Known) or isinstance(otherwise, Known) or varies(then) else None
    sides = (value.value if isinstance(value, Maybe) else value for value in (then, otherwise))
    real = {value for value in sides if value is not None and not isinstance(value, (Known, Problem))}
    return Maybe(real.pop()) if len(real) == 1 else None
