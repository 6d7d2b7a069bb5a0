"""Reach a class's future subclasses after their decorators have run.

`__init_subclass__` comes before `@dataclass`, which then gives the subclass an `__init__` that calls no base. The one
hook after that is `__new__`. CPython cannot take a `__new__` off a class again, so it stays and passes calls on.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mcompat.engine.journal import Journal


class _New:
    """A descriptor, because `inspect.signature(cls)` reads `__new__` in preference to `__init__`."""

    def __init__(self, prepare: Callable[[type], None], own: Any) -> None:
        self.prepare, self.own = prepare, own

    def __get__(self, instance: object, owner: Any) -> Any:
        def __new__(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
            self.prepare(cls)
            new = self._next(cls)
            return new(cls) if new is object.__new__ else new(cls, *args, **kwargs)

        following = self._next(owner)
        vars(__new__)["__wrapped__"] = owner.__init__ if following is object.__new__ else following
        return __new__

    def _next(self, cls: type) -> Any:
        """The `__new__` that the lookup would have found here, had no class been given one of these."""
        entries = [vars(base).get("__new__") for base in cls.__mro__]
        originals = (entry.own if isinstance(entry, _New) else entry for entry in entries[entries.index(self) :])
        found = next(filter(None, originals))
        return getattr(found, "__func__", found)


def before_each_instance(journal: Journal, base: Any, prepare: Callable[[type], None]) -> None:
    """Call `prepare(cls)` whenever a subclass of `base` that is defined from now on makes an instance."""
    own = vars(base).get("__init_subclass__")
    if getattr(getattr(own, "__func__", None), "prepare", None) is prepare:
        journal.set(base, "__init_subclass__", own)  # shared, and journalled so that the engine knows
        return

    def __init_subclass__(cls: Any, /, **kwargs: Any) -> None:
        (own.__get__(None, cls) if own else super(base, cls).__init_subclass__)(**kwargs)
        if not isinstance(new := vars(cls).get("__new__"), _New):
            cls.__new__ = _New(prepare, new)

    vars(__init_subclass__)["prepare"] = prepare
    __init_subclass__.__module__ = base.__module__
    __init_subclass__.__qualname__ = f"{base.__qualname__}.__init_subclass__"
    journal.set(base, "__init_subclass__", classmethod(__init_subclass__))
