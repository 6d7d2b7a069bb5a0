"""Actions on attributes. A target is written "package.module:name" or "package.module:Class.name"."""

from __future__ import annotations

import dataclasses
import importlib
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import FunctionType, ModuleType
from typing import Any

from mcompat.engine.journal import MISSING, Journal
from mcompat.engine.patch import Action, Function, Probe
from mcompat.engine.probes import Condition
from mcompat.engine.signatures import disguise, forwards_everything, signature_of, unbound

When = Mapping[str, str] | None


def _owner(module: ModuleType, target: str) -> tuple[Any, str]:
    *path, name = target.partition(":")[2].split(".")
    owner = module
    for part in path:
        owner = getattr(owner, part)
    return owner, name


def _resolve(module: ModuleType, target: str) -> tuple[Any, str, Any]:
    """The owner, the name and the raw attribute, with no descriptor binding."""
    from wrapt import resolve_path

    owner, name, value = resolve_path(module, target.partition(":")[2])
    return owner, name, value


def load(target: str) -> Any:
    """Import the object that a target names."""
    module = importlib.import_module(target.partition(":")[0])
    return getattr(*_owner(module, target))


def _action(
    verb: str,
    target: str,
    install: Callable[[ModuleType, Journal], None],
    subject: Callable[[ModuleType], Any],
    needed: Probe | None,
    confirm: Probe | None,
    when: When,
) -> Action:
    """`subject` finds, in the module, what the two probes look at."""

    def on_subject(probe: Probe | None) -> Callable[[ModuleType], bool] | None:
        return probe and (lambda module: probe(subject(module)))

    looks = any(probe is not None and not isinstance(probe, Condition) for probe in (needed, confirm))
    module = target.partition(":")[0]
    return Action(verb, module, target, install, on_subject(needed), when or {}, on_subject(confirm), looks)


def _is_defined_in(value: Any, owner: Any) -> bool:
    # A name imported from elsewhere is changed in this module alone, not in the module that defines it.
    return isinstance(owner, ModuleType) and getattr(value, "__module__", None) == owner.__name__


def _name_after(value: Any, owner: Any, name: str) -> None:
    """Pickle finds a function by its module and qualified name."""
    value.__name__ = name
    if isinstance(owner, type):
        value.__module__, value.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"
    else:
        value.__module__, value.__qualname__ = owner.__name__, name


def _legible(raw: Any, name: str) -> Any:
    """The function in `raw`, behind its proper name and signature if another tool's wrapper hides them."""
    function = unbound(raw)
    try:
        outer = inspect.signature(function)
        hidden = forwards_everything(outer) and signature_of(function, name) != outer
    except (TypeError, ValueError):
        return function
    if not hidden and getattr(function, "__name__", name) == name:
        return function

    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    disguise(forward, function, name)
    forward.__name__ = name
    return forward


def _inherited(owner: type, name: str, function: Any) -> Function:
    """Look the base's method up at each call, so that a later patch of the base still takes effect."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(owner, self), name)(*args, **kwargs)

    disguise(method, function, name)
    return method


def install_wrapper(journal: Journal, owner: Any, name: str, make: Callable[[Any], Function]) -> None:
    """Replace a function, method or property getter with `make(original)`. For use inside `custom`."""
    raw = inspect.getattr_static(owner, name) if isinstance(owner, type) else getattr(owner, name)
    original = _legible(raw, name)
    if isinstance(owner, type) and name not in vars(owner) and type(raw) is FunctionType:
        original = _inherited(owner, name, original)
    wrapper = make(original)
    if type(wrapper) is not FunctionType or wrapper is original:
        raise TypeError("a wrapper must be a new plain function: torch.compile and pickle bypass anything else")
    disguise(wrapper, original, name)
    _name_after(wrapper, owner, name)
    installed: Any = wrapper
    if isinstance(raw, property):
        installed = raw.getter(wrapper)
    elif isinstance(raw, (staticmethod, classmethod)):
        installed = staticmethod(wrapper) if isinstance(raw, staticmethod) else classmethod(wrapper)
    journal.set(owner, name, installed, has_copies=_is_defined_in(raw, owner))


def wrap(
    target: str,
    make: Callable[[Any], Function],
    *,
    needed: Probe | None = None,
    confirm: Probe | None = None,
    when: When = None,
) -> Action:
    """Replace a function, method or property getter with `make(original)`. The probes get the original.

    A wrapper that takes `*args, **kwargs` advertises the original's signature plus its own keyword-only
    parameters; any other wrapper advertises its own signature.
    """

    def install(module: ModuleType, journal: Journal) -> None:
        install_wrapper(journal, *_owner(module, target), make)

    def original(module: ModuleType) -> Any:
        _, name, raw = _resolve(module, target)
        return _legible(raw, name)

    return _action("wrap", target, install, original, needed, confirm, when)


def replace(
    target: str,
    make: Callable[[Any], Any],
    *,
    needed: Probe | None = None,
    confirm: Probe | None = None,
    when: When = None,
) -> Action:
    """Replace a constant, table or class with `make(old)`. The probes get the old value."""

    def install(module: ModuleType, journal: Journal) -> None:
        owner, name, old = _resolve(module, target)
        journal.set(owner, name, make(old), has_copies=callable(old) and _is_defined_in(old, owner))

    return _action("replace", target, install, lambda module: _resolve(module, target)[2], needed, confirm, when)


def _absent(target: str, needed: Probe | None) -> Callable[[ModuleType], bool]:
    def probe(module: ModuleType) -> bool:
        owner, name = _owner(module, target)
        return inspect.getattr_static(owner, name, MISSING) is MISSING and (needed is None or needed(owner))

    return probe


def add(target: str, make: Callable[[], Any], *, needed: Probe | None = None, when: When = None) -> Action:
    """Set a missing attribute to `make()`. `needed` gets the module or class that lacks it."""

    def install(module: ModuleType, journal: Journal) -> None:
        owner, name = _owner(module, target)
        value = make()
        if isinstance(value, (FunctionType, type)) and "<locals>" in value.__qualname__:
            _name_after(value, owner, name)
        journal.set(owner, name, value)

    return Action("add", target.partition(":")[0], target, install, _absent(target, needed), when or {})


def alias(target: str, source: str, *, needed: Probe | None = None, when: When = None) -> Action:
    """Make a missing module-level name mean `source`.

    The source is imported on first use: importing it from inside Megatron's own import could be circular.
    """
    name = target.partition(":")[2]

    def install(module: ModuleType, journal: Journal) -> None:
        fallback = vars(module).get("__getattr__")

        def __getattr__(wanted: str) -> Any:
            if wanted == name:
                return load(source)
            if fallback is None:
                raise AttributeError(f"module {module.__name__!r} has no attribute {wanted!r}")
            return fallback(wanted)

        _name_after(__getattr__, module, "__getattr__")
        if fallback is not None:
            vars(__getattr__)["__wrapped__"] = fallback
        journal.set(module, "__getattr__", __getattr__)

    return Action(
        "alias",
        target.partition(":")[0],
        target,
        install,
        _absent(target, needed),
        when or {},
        sources={target: source},
    )


def custom(
    target: str,
    install: Callable[[Any, Journal], None],
    *,
    needed: Probe | None = None,
    confirm: Probe | None = None,
    when: When = None,
) -> Action:
    """Any other change. `install` and the probes get the module, or the object if the target names one."""

    def subject(module: ModuleType) -> Any:
        return getattr(*_owner(module, target)) if ":" in target else module

    return _action(
        "custom", target, lambda module, journal: install(subject(module), journal), subject, needed, confirm, when
    )


def around_import(
    module: str,
    context: Callable[[], AbstractContextManager[object]],
    *,
    needed: Probe | None = None,
    confirm: Probe | None = None,
    when: When = None,
) -> Action:
    """Run a module's own code inside `context()`, for an import that fails. The probes get the empty module."""
    action = _action("around-import", module, lambda *_: None, lambda empty: empty, needed, confirm, when)
    return dataclasses.replace(action, around=context)
