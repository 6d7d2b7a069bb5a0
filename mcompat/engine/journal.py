"""Record each change by identity, so that it can be checked and undone."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from mcompat.engine.signatures import hides_keywords, layers, unbound

MISSING: Any = object()


class Standing(enum.Enum):
    OUTERMOST = enum.auto()
    WRAPPED = enum.auto()  # still called, from inside a later wrapper
    HIDDEN = enum.auto()  # still called, but the later wrapper rejects the keywords that we added
    GONE = enum.auto()


@dataclass(eq=False)
class Edit:
    owner: Any
    name: str
    old: Any
    new: Any
    has_copies: bool  # whether `from owner import name` elsewhere should follow this edit

    def standing(self) -> Standing:
        current = vars(self.owner).get(self.name, MISSING)
        if current is self.new:
            return Standing.OUTERMOST
        ours = unbound(self.new)
        if not callable(current if not isinstance(current, (classmethod, property)) else unbound(current)):
            return Standing.GONE
        if not any(layer is ours for layer in layers(current, self.owner)):
            return Standing.GONE
        return Standing.HIDDEN if hides_keywords(unbound(current), ours) else Standing.WRAPPED

    def undo(self) -> None:
        if vars(self.owner).get(self.name, MISSING) is not self.new:
            return  # someone else's value now; it is not ours to remove
        if self.old is MISSING:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.old)


class Journal:
    """The changes made by one action."""

    def __init__(self) -> None:
        self.edits: list[Edit] = []
        self._undo: list[Callable[[], object]] = []

    def set(self, owner: Any, name: str, value: Any, *, has_copies: bool = False) -> None:
        edit = Edit(owner, name, vars(owner).get(name, MISSING), value, has_copies)
        setattr(owner, name, value)
        edit.new = vars(owner).get(name, value)  # a class may store something else, e.g. a static method
        self.edits.append(edit)
        self._undo.append(edit.undo)

    def on_undo(self, callback: Callable[[], object]) -> None:
        """For a change that is not an attribute assignment."""
        self._undo.append(callback)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


def _is_our_definition(namespace: dict[str, Any], value: Any) -> bool:
    """A patch's own function is no copy: undoing the patch must leave it for the next `apply`."""
    home = str(namespace.get("__name__"))
    return home.startswith("mcompat.") and getattr(value, "__module__", None) == home


def redirect_copies(pairs: Iterable[tuple[Any, Any]]) -> None:
    """Rebind every module-level name that holds the first of a pair to the second, as if pair by pair."""
    successors: dict[int, Any] = {}
    for old, new in reversed(list(pairs)):
        if old is not MISSING and new is not MISSING:
            successors[id(old)] = successors.get(id(new), new)
    if not successors:
        return
    for module in list(sys.modules.values()):
        if not issubclass(type(module), ModuleType):
            continue
        # Not `vars` or `getattr`: either would trigger a lazy module's import.
        namespace = object.__getattribute__(module, "__dict__")
        for name, value in list(namespace.items()):
            if id(value) in successors and not _is_our_definition(namespace, value):
                namespace[name] = successors[id(value)]
