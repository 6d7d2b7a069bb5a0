"""The calls with which programs ask what the installed Megatron is, or has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from mcompat.errors import UsageError
from mcompat.scan import facts
from mcompat.scan.classes import readable_bases
from mcompat.scan.terms import Class, Function, Module
from mcompat.scan.values import UNDECIDED, Instance, Known, Maybe, Problem, Value
from mcompat.versions.ranges import Fit, fit
from mcompat.versions.table import CORE

if TYPE_CHECKING:
    from mcompat.scan.world import World


def _real(value: Value) -> Value:
    return value.value if isinstance(value, Maybe) else value


def _text(arguments: Sequence[Value], index: int) -> str:
    value = arguments[index] if index < len(arguments) else None
    return value.value if isinstance(value, Known) and isinstance(value.value, str) else ""


def _is_megatron(world: World, value: Value) -> bool:
    if isinstance(value, (Class, Instance)):
        return any(world.is_megatron(base.location) for base in readable_bases(world, value))
    return isinstance(value, Module) and world.is_megatron(value.name)


def _hasattr(world: World, arguments: Sequence[Value]) -> Value:
    owner, name = _real(arguments[0]), _text(arguments, 1)
    if not _is_megatron(world, owner):
        return None
    if not name:
        return UNDECIDED
    if isinstance(world.attribute(owner, name), Problem):
        return _absent(world, owner, name, Known(False))
    return Known(True, varies=True)


def _getattr(world: World, arguments: Sequence[Value]) -> Value:
    owner, name = _real(arguments[0]), _text(arguments, 1)
    value = world.attribute(owner, name) if name else None
    if isinstance(value, Problem):
        return _absent(world, owner, name, arguments[2] if len(arguments) == 3 else None)
    return value


def _absent(world: World, owner: Value, name: str, default: Value) -> Value:
    if isinstance(owner, Instance):  # a subclass or the program may have added it
        return UNDECIDED if world.is_member_somewhere(name) else None
    return Known(default.value, varies=True) if isinstance(default, Known) else default


def _signature(world: World, arguments: Sequence[Value]) -> Value:
    callee = world.callee(_real(arguments[0]))
    if callee is None:
        return UNDECIDED
    return facts.signature([name.strip("*=") for name in callee.parameters if name not in ("*", "/")])


def fields(world: World, value: Value) -> Value:
    if not isinstance(value, (Class, Instance)) or not _is_megatron(world, value):
        return None
    names = (name for base in readable_bases(world, value) for name in base.fields or ())
    return Known(dict.fromkeys((name.rstrip("=") for name in names), True), varies=True)


def _distribution_version(world: World, arguments: Sequence[Value]) -> Value:
    if _text(arguments, 0).lower().replace("_", "-").replace(".", "-") != CORE:
        return None
    world.consult()
    return Known(world.release, varies=True)


def _matches(world: World, arguments: Sequence[Value]) -> Value:
    if len(arguments) > 1 and _text(arguments, 1) != CORE:
        return None
    world.consult()
    try:
        return Known(fit(world.release, _text(arguments, 0) or "?") is Fit.YES, varies=True)
    except UsageError:
        return UNDECIDED


def _import_module(world: World, arguments: Sequence[Value]) -> Value:
    return world.module(name) if world.is_megatron(name := _text(arguments, 0)) else None


def _find_spec(world: World, arguments: Sequence[Value]) -> Value:
    module = _import_module(world, arguments)
    return Known(None, varies=True) if isinstance(module, Problem) else module


def looks_like_one(world: World, arguments: Sequence[Value]) -> bool:
    """Whether a call of the program's own helper may be a probe, as in `accepts(GPTModel, "vp_stage")`."""
    if any(map(facts.is_version, arguments)):
        return True
    subject = _real(arguments[0]) if len(arguments) == 2 and _text(arguments, 1).isidentifier() else None
    if isinstance(subject, (Class, Function)):
        return world.is_megatron(subject.location)
    return isinstance(subject, Module) and world.is_megatron(subject.name)


PROBES: dict[str, Callable[[World, Sequence[Value]], Value]] = {
    "builtins.hasattr": _hasattr,
    "builtins.getattr": _getattr,
    "inspect.signature": _signature,
    "inspect.getfullargspec": lambda world, arguments: UNDECIDED,
    "dataclasses.fields": lambda world, arguments: fields(world, _real(arguments[0])),
    "importlib.metadata.version": _distribution_version,
    "importlib_metadata.version": _distribution_version,
    "importlib.import_module": _import_module,
    "importlib.util.find_spec": _find_spec,
    "mcompat.versions.matches": _matches,
}
