"""Let a dataclass and its subclasses take fields that another release of it has.

Frameworks copy every same-named argument into `dataclasses.fields(cls)`, and take a name there as a promise of the
feature. So the class's own table and signature never change. A field joins the table of just those instances that
were given it, which is where `replace`, `asdict` and `fields(instance)` look.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from mcompat.engine.actions import When, custom
from mcompat.engine.journal import MISSING, Journal
from mcompat.engine.patch import Action, Function, Probe
from mcompat.engine.subclasses import before_each_instance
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
    adopted: weakref.WeakSet[type] = dataclasses.field(default_factory=weakref.WeakSet)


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


class _Copied(str):
    """A keyword whose value `dataclasses.replace` took from the instance, and not from its caller."""

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


@functools.cache
def _copying(name: str) -> Any:
    """An entry that makes `replace` pass `name` as a `_Copied`. It is an `InitVar`, so `fields` leaves it out."""
    entry = getattr(dataclasses.make_dataclass("Copying", [(name, dataclasses.InitVar, None)]), _TABLE)[name]
    entry.name = _Copied(name)
    return entry


class _InstanceTable(dict[str, Any]):
    twice_named: Iterable[str] = ()

    def values(self) -> Any:
        return [*(_copying(name) for name in self.twice_named if name in self and self[name].init), *super().values()]


class _Table(dict[str, Any]):
    """A dictionary itself, since pydantic takes it from the class's `__dict__`."""

    def __get__(self, instance: object, owner: type) -> dict[str, Any]:
        if instance is None:
            return self
        twice_named = [
            name
            for addition in _additions
            if issubclass(owner, addition.owner)
            for field in addition.fields.values()
            if field.same_as
            for name in (field.name, field.same_as)
        ]
        added = {name: field.entry for name in _given_names(instance) if (field := _field(owner, name))}
        if not added and not twice_named:
            return self
        table = _InstanceTable(self, **added)
        table.twice_named = twice_named
        return table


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


def _reconcile(cls: type, field: Field, own_name: str, values: dict[str, Any]) -> Any:
    """One value, from those passed under the two names of a field."""
    added, own = values[field.name], values.get(own_name, values[field.name])
    copied = {name for name in values if isinstance(name, _Copied)}
    if added == own or field.name in copied:
        return own
    if own_name in copied:
        return added
    if field.prefer:
        return values[field.prefer]
    if field.default not in (added, own):
        raise UsageError(f"{cls.__name__} got {field.name}={added!r} and {own_name}={own!r}, two names of one field")
    return added if own == field.default else own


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
        state = {}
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
        for name, value in state.items():
            vars(self)[name] = value
        original(self, *args, **kwargs)
        if fields and not _given_names(self):  # pydantic's constructor starts a new `__dict__`
            vars(self).update(state)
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


def _hands_keywords_up(cls: type) -> bool:
    """An author's own `__init__(**kwargs)` gets the first look at its keywords, and what it hands up reaches us."""
    code = getattr(inspect.unwrap(vars(cls)["__init__"]), "__code__", None)
    generated = "__is_pydantic_dataclass__" in vars(cls)
    return not generated and (code is None or bool(code.co_flags & inspect.CO_VARKEYWORDS))


def _adopt(cls: type, addition: _Addition) -> None:
    """Additions share one set of wrappers, and each journals it, so that the engine knows that they are stacked."""
    members = vars(cls)
    if _TABLE not in members or cls in addition.adopted:
        return
    table = members[_TABLE]
    addition.journal.set(cls, _TABLE, table if isinstance(table, _Table) else _Table(table))
    for name, make in (("__init__", _taking_fields), ("__eq__", _comparing_fields), ("__repr__", _showing_fields)):
        method = members.get(name)
        if method is None or (name == "__init__" and cls is not addition.owner and _hands_keywords_up(cls)):
            continue
        if not hasattr(method, _OURS):
            method = functools.update_wrapper(make(method), method)
            method.__module__, method.__qualname__ = cls.__module__, f"{cls.__qualname__}.{name}"
            setattr(method, _OURS, True)
        addition.journal.set(cls, name, method)
    addition.adopted.add(cls)


def _family(cls: type) -> Iterator[type]:
    yield cls
    subclasses: list[type] = cls.__subclasses__()
    for subclass in subclasses:
        yield from _family(subclass)


def _adopt_with_bases(cls: type) -> None:
    for addition in tuple(_additions):
        for base in cls.__mro__:
            if addition.owner in base.__mro__:
                _adopt(base, addition)


def add_fields(
    target: str, make: Callable[[], Iterable[Field]], *, needed: Probe | None = None, when: When = None
) -> Action:
    """Make a dataclass take, by keyword, those of `make()` that it lacks. `needed` gets the class."""

    def missing(cls: type) -> dict[str, Field]:
        own = getattr(cls, _TABLE)
        return {f.name: f for f in make() if f.name not in own and (f.same_as is None or f.same_as in own)}

    def install(cls: type, journal: Journal) -> None:
        addition = _Addition(cls, missing(cls), journal)
        before_each_instance(journal, cls, _adopt_with_bases)
        _names.update(addition.fields)
        _additions.append(addition)
        journal.on_undo(lambda: _additions.remove(addition))
        for field in addition.fields.values():
            if field.same_as or field.readable:
                journal.set(cls, field.name, _Attribute(field))
        for member in dict.fromkeys(_family(cls)):
            _adopt_with_bases(member)

    return custom(target, install, needed=lambda cls: bool(missing(cls)) and (not needed or needed(cls)), when=when)
