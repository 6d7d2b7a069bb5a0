"""What source code says, before any release is chosen. `None` stands for an expression that we do not follow."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class Term:
    """Compared by identity, so that a world can remember a term's value without hashing its parts."""

    __slots__ = ()


UNBOUND = Term()


@dataclass(eq=False, slots=True)
class Const(Term):
    value: object


@dataclass(eq=False, slots=True)
class Import(Term):
    module: str


@dataclass(eq=False, slots=True)
class Attr(Term):
    base: Term
    name: str


@dataclass(eq=False, slots=True)
class Call(Term):
    function: Term | None
    arguments: tuple[Term | None, ...]
    keywords: tuple[str, ...] = ()
    unpacks: bool = False  # has `*args` or `**kwargs`
    spellings: tuple[str, ...] = ()  # what the caller calls each positional argument


@dataclass(eq=False, slots=True)
class Op(Term):
    """An operator, by its class name in `ast`."""

    name: str
    operands: tuple[Term | None, ...]


@dataclass(eq=False, slots=True)
class Choice(Term):
    test: Term | None
    then: Term | None
    otherwise: Term | None


@dataclass(eq=False, slots=True)
class InstanceOf(Term):
    cls: Term


@dataclass(eq=False, slots=True)
class Super(Term):
    cls: Class


@dataclass(eq=False, slots=True)
class Lineage(Term):
    """A class and its bases, in the order of attribute lookup."""

    cls: Class


@dataclass(eq=False, slots=True)
class Succeeds(Term):
    """Whether the body of a `try` gets through its uses without reaching a handler."""

    uses: list[Use]
    handled: frozenset[str]
    depth: int  # how many entries of a use's `caught` belong to this `try` and those around it


class Passed(NamedTuple):
    """How Megatron's own code calls a function."""

    caller: str | None  # the method that makes the call, if it is made on `self`
    positions: int
    keywords: tuple[str, ...]


Binding = Literal["plain", "static", "class", "property"]


@dataclass(eq=False, slots=True)
class Function(Term):
    location: str  # "module:Class.name"
    parameters: tuple[str, ...]  # as in source, without the defaults' values: "a", "/", "b=", "*", "*args", "**kwargs"
    binding: Binding = "plain"
    returns: Term | None = None
    forwards_to: Term | None = None  # the function whose signature Megatron's `@copy_signature` gives this one
    abstract: bool = False
    passed: Passed | None = None


@dataclass(eq=False)
class Class(Term):
    location: str
    bases: tuple[Term | None, ...]
    members: dict[str, Term | None] = field(default_factory=dict)
    attributes: dict[str, Term | None] = field(default_factory=dict)  # those that only instances have
    fields: tuple[str, ...] | None = None  # a dataclass's own constructor parameters
    extended: set[str] = field(default_factory=set)  # what it takes from `super()`

    def __post_init__(self) -> None:
        self.lineage = Lineage(self)


Condition = tuple[Term, bool]
Kind = Literal["import", "attribute", "keyword", "arguments", "assignment", "check", "override"]


@dataclass(eq=False, slots=True)
class Use:
    """One thing that a release may reject. It runs only under `conditions`, inside handlers for `caught`."""

    kind: Kind
    line: int
    term: Term  # what is imported, read, called, assigned to, or required to be true
    name: str  # the keyword, the assigned or overridden attribute, the callee, or the test as written
    conditions: tuple[Condition, ...]
    caught: tuple[frozenset[str], ...]
    certain: bool = True  # false for a keyword that was put into a dictionary on another branch


@dataclass(eq=False)
class Module:
    name: str
    names: dict[str, Term | None] = field(default_factory=dict)
    stars: list[str] = field(default_factory=list)
    open: bool = False  # may have names that reading does not show
    uses: list[Use] = field(default_factory=list)
    attributes_read: set[str] = field(default_factory=set)  # of any object but `super()`
    cells: list[tuple[int, int]] = field(default_factory=list)  # in a notebook: the lines before each, and its number

    def place(self, line: int) -> tuple[int | None, int]:
        """The cell, if any, and the line within it."""
        return next(((cell, line - before) for before, cell in reversed(self.cells) if before < line), (None, line))


def term_at(location: str) -> Term:
    """The term for "module" or "module:Class.name"."""
    module, _, path = location.partition(":")
    term: Term = Import(module)
    for name in path.split(".") if path else ():
        term = Attr(term, name)
    return term
