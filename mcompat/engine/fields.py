"""Let a dataclass and its subclasses take fields that another release of it has.

Frameworks copy every same-named argument into `dataclasses.fields(cls)`, and take a name there as a promise of the
feature. So the class's own table and signature never change. A field joins the table of just those instances that
were given it, which is where `replace`, `asdict` and `fields(instance)` look.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from mcompat.engine.actions import When, custom
from mcompat.engine.journal import MISSING, Journal
from mcompat.engine.patch import Action, Function, Probe
from mcompat.errors import UsageError

_TABLE = "__dataclass_fields__"
_GIVEN = "_mcompat_given"  # on an instance: the names of the added fields that it was given
_OURS = "_mcompat_takes_fields"  # on a method


@dataclasses.dataclass(frozen=True, eq=False)
class Field:
    name: str
    default: Any = None
    check: Callable[[Any], None] | None = None  # raises for a value that cannot be honoured
    then: Callable[[Any, Any], None] | None = None  # gets the finished instance and the value
    same_as: str | None = None  # the class's own name for it; `hasattr(cls, name)` is then true
    prefer: str | None = None  # which of the two names wins if they disagree; by default, the one off its default
    readable: bool = False  # whether instances that were not given it have the attribute too

    @functools.cached_property
    def entry(self) -> Any:
        spec = (self.name, Any, dataclasses.field(default_factory=lambda: self.default, kw_only=True))
        return dataclasses.fields(dataclasses.make_dataclass("Added", [spec]))[0]


@dataclasses.dataclass(eq=False)
class _Addition:
    owner: type
    fields: dict[str, Field]
    journal: Journal


_additions: list[_Addition] = []
_names = {_GIVEN}  # every name ever added to any class: a call without one of them costs one set lookup


def given(instance: object, name: str, default: Any = None) -> Any:
    """An added field's value, if the instance was built with it. An attribute that was merely set does not count."""
    return getattr(instance, name) if name in _given_names(instance) else default


def is_shared_method(function: Function) -> bool:
    return hasattr(function, _OURS)


def _given_names(instance: object) -> tuple[str, ...]:
    return getattr(instance, _GIVEN, ())


def _field(cls: type, name: str) -> Field | None:
    """A subclass that declares the name itself keeps its own meaning of it."""
    if name in getattr(cls, _TABLE):
        return None
    return next((a.fields[name] for a in _additions if name in a.fields and issubclass(cls, a.owner)), None)


class _Table:
    def __init__(self, own: dict[str, Any]) -> None:
        self.own = own

    def __get__(self, instance: object, owner: type) -> dict[str, Any]:
        if instance is None or not (names := _given_names(instance)):
            return self.own
        return {**self.own, **{name: field.entry for name in names if (field := _field(owner, name))}}


class _Attribute:
    """Behaves as a plain instance attribute wherever the field does not apply."""

    def __init__(self, field: Field) -> None:
        self.field = field

    def _applies(self, instance: object) -> bool:
        name = self.field.name
        return (self.field.readable or name in _given_names(instance)) and name not in getattr(type(instance), _TABLE)

    def __get__(self, instance: object, owner: type) -> Any:
        field = self.field
        if instance is None:
            value = field.default if field.same_as else MISSING
        elif not self._applies(instance):
            value = vars(instance).get(field.name, MISSING)
        else:
            value = getattr(instance, field.same_as) if field.same_as else vars(instance).get(field.name, field.default)
        if value is MISSING:
            raise AttributeError(f"{owner.__name__!r} object has no attribute {field.name!r}")
        return value

    def __set__(self, instance: object, value: Any) -> None:
        field = self.field
        if self._applies(instance):
            if field.check:
                field.check(value)
            if field.same_as:
                setattr(instance, field.same_as, value)
                return
        vars(instance)[field.name] = value

    def __delete__(self, instance: object) -> None:
        if vars(instance).pop(self.field.name, MISSING) is MISSING:
            raise AttributeError(self.field.name)


def _being_replaced(cls: type) -> Any:
    """The instance that `dataclasses.replace` is copying: it passes both names, and only one holds the change."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "__post_init__":
        if frame.f_globals is vars(dataclasses) and frame.f_code.co_name in ("replace", "_replace"):
            source = frame.f_locals[frame.f_code.co_varnames[0]]
            return source if type(source) is cls else None
        frame = frame.f_back
    return None


def _reconcile(cls: type, field: Field, own_name: str, values: dict[str, Any]) -> Any:
    """One value, from those passed under the two names of a field."""
    added, own = values[field.name], values.get(own_name, values[field.name])
    if added == own:
        return own
    source = _being_replaced(cls)
    if source is None and field.prefer:
        return values[field.prefer]
    unchanged = field.default if source is None else getattr(source, own_name)
    if unchanged not in (added, own):
        raise UsageError(f"{cls.__name__} got {field.name}={added!r} and {own_name}={own!r}, two names of one field")
    return added if own == unchanged else own


def _taking_fields(original: Function) -> Function:
    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        if _names.isdisjoint(kwargs):
            original(self, *args, **kwargs)
            return
        kwargs.pop(_GIVEN, None)  # from `cls(**vars(instance))`
        declared = _parameter_names(original)
        fields = [
            field for name in kwargs if name in _names and name not in declared and (field := _field(type(self), name))
        ]
        state = vars(self)
        for field in fields:
            if field.check:
                field.check(kwargs[field.name])
            if field.same_as:
                kwargs[field.same_as] = _reconcile(type(self), field, field.same_as, kwargs)
            else:
                state[field.name] = kwargs[field.name]
            del kwargs[field.name]
        if fields:
            state[_GIVEN] = tuple(dict.fromkeys([*_given_names(self), *(field.name for field in fields)]))
        original(self, *args, **kwargs)
        for field in fields:
            if field.then:
                field.then(self, getattr(self, field.name))

    return __init__


def _added_values(instance: object) -> dict[str, Any]:
    fields = filter(None, (_field(type(instance), name) for name in _given_names(instance)))
    values = ((field, getattr(instance, field.name)) for field in fields if not field.same_as)
    return {field.name: value for field, value in values if value is not field.default and value != field.default}


def _comparing_fields(original: Function) -> Function:
    def __eq__(self: Any, other: Any) -> Any:
        equal = original(self, other)
        return _added_values(self) == _added_values(other) if equal is True else equal

    return __eq__


def _showing_fields(original: Function) -> Function:
    def __repr__(self: Any) -> Any:
        text, added = original(self), "".join(f", {name}={value!r}" for name, value in _added_values(self).items())
        return f"{text[:-1]}{added})" if text.endswith(")") and added not in text else text

    return __repr__


def _parameter_names(function: Function) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()


def _takes_any_keyword(function: Function) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is None or bool(code.co_flags & inspect.CO_VARKEYWORDS)


def _adopt(cls: type, addition: _Addition) -> None:
    """Additions share one set of wrappers, and each journals it, so that the engine knows that they are stacked."""
    members = vars(cls)
    if _TABLE not in members:
        return
    table = members[_TABLE]
    addition.journal.set(cls, _TABLE, table if isinstance(table, _Table) else _Table(table))
    for name, make in (("__init__", _taking_fields), ("__eq__", _comparing_fields), ("__repr__", _showing_fields)):
        method = members.get(name)
        # An author's own `__init__(**kwargs)` gets the first look at its keywords; what it hands up reaches us.
        if method is None or (name == "__init__" and cls is not addition.owner and _takes_any_keyword(method)):
            continue
        if not hasattr(method, _OURS):
            method = functools.update_wrapper(make(method), method)
            method.__module__, method.__qualname__ = cls.__module__, f"{cls.__qualname__}.{name}"
            setattr(method, _OURS, True)
        addition.journal.set(cls, name, method)


def _family(cls: type) -> Iterator[type]:
    yield cls
    subclasses: list[type] = cls.__subclasses__()
    for subclass in subclasses:
        yield from _family(subclass)


def _watch_for_subclasses() -> None:
    """`@dataclass` gives a subclass an `__init__` that calls no base, and does so after every hook that a base has."""
    namespace = vars(dataclasses)
    process = namespace["_process_class"]
    if hasattr(process, _OURS):
        return

    @functools.wraps(process)
    def _process_class(*args: Any, **kwargs: Any) -> Any:
        cls = process(*args, **kwargs)
        for addition in tuple(_additions):
            if addition.owner in cls.__mro__:
                _adopt(cls, addition)
        return cls

    setattr(_process_class, _OURS, _process_class)
    namespace["_process_class"] = _process_class


def _withdraw(addition: _Addition) -> None:
    _additions.remove(addition)
    namespace = vars(dataclasses)
    watcher = namespace["_process_class"]
    if not _additions and vars(watcher).get(_OURS) is watcher:
        namespace["_process_class"] = watcher.__wrapped__


def add_fields(
    target: str, make: Callable[[], Iterable[Field]], *, needed: Probe | None = None, when: When = None
) -> Action:
    """Make a dataclass take, by keyword, those of `make()` that it lacks. `needed` gets the class."""

    def missing(cls: type) -> dict[str, Field]:
        own = getattr(cls, _TABLE)
        return {f.name: f for f in make() if f.name not in own and (f.same_as is None or f.same_as in own)}

    def install(cls: type, journal: Journal) -> None:
        addition = _Addition(cls, missing(cls), journal)
        _watch_for_subclasses()
        _names.update(addition.fields)
        _additions.append(addition)
        journal.on_undo(lambda: _withdraw(addition))
        for field in addition.fields.values():
            if field.same_as or field.readable:
                journal.set(cls, field.name, _Attribute(field))
        for member in dict.fromkeys(_family(cls)):
            _adopt(member, addition)

    return custom(target, install, needed=lambda cls: bool(missing(cls)) and (not needed or needed(cls)), when=when)
