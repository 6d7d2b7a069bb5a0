"""Look through other tools' wrappers, and make our own look like the function they stand for."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from inspect import Parameter, Signature
from types import FunctionType
from typing import Any

_VARIADIC = {Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD}
_MAX_DEPTH = 4  # of wrappers that do not declare what they wrap


def unbound(value: Any) -> Any:
    """The function inside a static method, class method or property."""
    if isinstance(value, (staticmethod, classmethod)):
        return value.__func__
    return value.fget if isinstance(value, property) else value


def _held_by(function: Any, owner: object) -> list[Any]:
    if isinstance(function, (functools.partial, functools.partialmethod)):
        return [function.func, *function.args, *function.keywords.values()]
    held = []
    if type(function) is FunctionType:
        for cell in function.__closure__ or ():
            try:
                held.append(cell.cell_contents)
            except ValueError:  # not assigned yet
                continue
        held += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        # Patchers also keep the original in a global of theirs, or on the owner under another name.
        for name in function.__code__.co_names:
            held += [function.__globals__.get(name), getattr(owner, "__dict__", {}).get(name)]
    return held


def layers(function: Any, owner: object = None) -> Iterator[Any]:
    """`function`, then the callables that it holds and so may call, nearest first."""
    level, seen = [unbound(function)], set()
    for _ in range(_MAX_DEPTH):
        below = []
        for layer in level:
            if layer is not None and id(layer) not in seen:
                seen.add(id(layer))
                yield layer
                level.append(getattr(layer, "__wrapped__", None))
                held = map(unbound, _held_by(layer, owner))
                below += [value for value in held if callable(value) and not isinstance(value, type)]
        level = below


def forwards_everything(signature: Signature) -> bool:
    return {parameter.kind for parameter in signature.parameters.values()} >= _VARIADIC


def signature_of(function: Callable[..., Any], name: str | None = None) -> Signature:
    """The signature of `function`; for a bare `*args, **kwargs` wrapper, that of the function `name` inside it."""
    outer = inspect.signature(function)
    if name and forwards_everything(outer):
        for layer in layers(function):
            if getattr(layer, "__name__", None) == name and not forwards_everything(inner := inspect.signature(layer)):
                return inner
    return outer


def _merged(own: Signature, original: Signature) -> Signature:
    """The original's parameters plus the wrapper's new keyword-only ones."""
    added = [
        parameter
        for parameter in own.parameters.values()
        if parameter.kind is Parameter.KEYWORD_ONLY and parameter.name not in original.parameters
    ]
    return original.replace(parameters=sorted([*original.parameters.values(), *added], key=lambda p: p.kind))


def disguise(wrapper: Any, original: Any, name: str) -> None:
    """Give `wrapper` the original's documentation, and a signature that shows what the pair accepts."""
    signature = inspect.signature(wrapper)
    if forwards_everything(signature):
        with contextlib.suppress(ValueError):  # some builtins have no signature
            signature = _merged(signature, signature_of(original, name))
    # Copying `__dict__` would copy Dynamo's pointer to the original, and torch.compile would skip the wrapper.
    functools.update_wrapper(wrapper, original, updated=())
    wrapper.__signature__ = signature
    for method in ("cache_clear", "cache_info"):
        if hasattr(original, method) and not hasattr(wrapper, method):
            setattr(wrapper, method, getattr(original, method))


def hides_keywords(outer: Any, wrapper: Any) -> bool:
    """Whether `outer` rejects a keyword that `wrapper`, beneath it, added to the original."""
    try:
        added = set(inspect.signature(wrapper).parameters) - set(inspect.signature(wrapper.__wrapped__).parameters)
        accepted = inspect.signature(outer, follow_wrapped=False).parameters
        if type(outer) is FunctionType:  # functools.wraps copies our `__signature__`, so ask the code itself
            accepted = inspect.signature(FunctionType(outer.__code__, {}, closure=outer.__closure__)).parameters
    except (AttributeError, TypeError, ValueError):
        return False
    return not added <= set(accepted) and all(p.kind is not Parameter.VAR_KEYWORD for p in accepted.values())
