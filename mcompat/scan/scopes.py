"""The names that are bound at one point of a file, and how branches join."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from mcompat.scan.terms import UNBOUND, Choice, Class, Condition, Term

Names = dict[str, Term | None]


@dataclass(eq=False)
class Scope:
    parent: Scope | None = None
    prefix: str = ""  # of the qualified names defined here
    cls: Class | None = None  # whose body or method this is
    is_class_body: bool = False
    names: Names = field(default_factory=dict)
    typing_only: Names = field(default_factory=dict)
    globals: set[str] = field(default_factory=set)
    returns: list[Term | None] = field(default_factory=list)
    deferred: list[Callable[[], None]] = field(default_factory=list)  # function bodies, which see the final names

    def lookup(self, name: str) -> Term | None:
        scope: Scope | None = self
        while scope:
            if name in scope.names:
                return scope.names[name]
            if name in scope.typing_only:
                return scope.typing_only[name]
            scope = scope.parent
        return UNBOUND

    def enclosing(self) -> Scope:
        """The scope that a function defined here can see."""
        return self.parent.enclosing() if self.is_class_body and self.parent else self


@dataclass(eq=False, slots=True)
class Keywords(Term):
    """A dictionary that may be passed as `**kwargs`: each key's line, and the conditions under which it was set."""

    keys: list[tuple[str, int, tuple[Condition, ...]]]


def either(test: Term | None, then: Term | None, otherwise: Term | None) -> Term | None:
    return then if then is otherwise else Choice(test, then, otherwise)


def join(test: Term | None, then: Names, otherwise: Names) -> Names:
    return {name: either(test, then.get(name, UNBOUND), otherwise.get(name, UNBOUND)) for name in then | otherwise}
