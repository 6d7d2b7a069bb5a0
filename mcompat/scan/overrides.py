"""Whether the program's own methods still fit where Megatron calls them, on one release."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from mcompat.scan import classes
from mcompat.scan.terms import Attr, Call, Class, Function, Module, Super, Use
from mcompat.scan.values import Foreign, Problem, Value

if TYPE_CHECKING:
    from mcompat.scan.checks import Outcome
    from mcompat.scan.world import World

_ABSTRACT_BASES = (Foreign("abc.ABC"), Foreign("typing.Protocol"))


def check(world: World, use: Use) -> Outcome:
    """The use is a class, or `Call(the name that is overridden or replaced, (the new function,))`."""
    if isinstance(use.term, Class):
        return _is_complete(world, use.term)
    assert isinstance(use.term, Call) and isinstance(use.term.function, Attr)
    base, own = use.term.function.base, world.likely(use.term.arguments[0])
    owner = base.cls if isinstance(base, Super) else world.likely(base)
    if not isinstance(own, Function) or world.is_megatron(own.location):
        return None
    if isinstance(owner, Module):
        original = world.likely(use.term.function)
        return _fits(world, own, original) if isinstance(original, Function) else None
    if not isinstance(owner, Class):
        return None
    bases = classes.lineage(world, owner)[isinstance(base, Super) :]
    definitions = [member for _, member in _members(world, bases, use.name) if world.is_megatron(member.location)]
    if not definitions:
        return _overrides_nothing(world, own, bases, use.name) if isinstance(base, Super) else None
    if use.name == "__init__":  # a base's constructor is called by its subclass, not by Megatron's callers
        definitions = [member for member in definitions if not classes.hands_on(world, member)][:1] or definitions
    original = next((member for member in definitions if member.passed), definitions[0])
    return _fits(world, own, original) if original.passed and _runs(world, owner, original.passed.caller) else None


def _members(world: World, bases: Sequence[Value], name: str) -> Iterator[tuple[Class, Function]]:
    for base in bases:
        if isinstance(base, Class) and isinstance(member := world.likely(base.members.get(name)), Function):
            yield base, member


def _runs(world: World, cls: Class, caller: str | None) -> bool:
    """Whether the class still has the method `caller`, and not another in its place."""
    name = caller and caller.rpartition(".")[2]
    for base, member in _members(world, classes.lineage(world, cls), name) if name else ():
        if member.location == caller:
            return True
        chains = name in base.extended or classes.hands_on(world, member)
        if not chains and not (name == "__init__" and world.is_megatron(base.location)):
            return False
    return caller is None


def _short(term: Class | Function) -> str:
    return term.location.partition(":")[2].rpartition("<locals>.")[2]


def _problem(label: str, message: str, error: str = "TypeError") -> Problem:
    """Never certain: only code that fits some release was written to be called by Megatron."""
    return Problem("override", label.rpartition(" ")[2], f"{label} {message}", error, certain=False)


def _overrides_nothing(world: World, own: Function, bases: Sequence[Value], name: str) -> Outcome:
    theirs = [base for base in bases if isinstance(base, Class) and world.is_megatron(base.location)]
    if not theirs or name.startswith("__") or name in world.project.attributes_read:
        return None
    if any(classes.may_provide(base, name) for base in bases) or any(name in base.members for base in theirs):
        return None
    return _problem(_short(own), f"is never called: {_short(theirs[0])} has no {name} to override", error="")


def _positional(function: Function) -> list[str]:
    names = [name for name in function.parameters if name != "/"]
    return names[: next((index for index, name in enumerate(names) if name.startswith("*")), len(names))]


def _fits(world: World, own: Function, original: Function) -> Outcome:
    """Whether `own` takes what Megatron passes to `original`."""
    if original.passed is None or own.binding == "property":
        return None
    _, count, keywords = original.passed
    is_bound = "." in _short(original) and original.binding != "static"
    positional, expected = _positional(own)[is_bound:], _positional(original)[is_bound:]
    names, expected = ([name.rstrip("=") for name in each] for each in (positional, expected))
    label = _short(own) if "." in _short(own) else f"the replacement of {_short(original)}"

    def unless_patched(candidates: Iterable[str]) -> str:
        method = _short(original).rpartition(".")[2]
        return ", ".join(name for name in candidates if not world.cover(f"*.{method}(-> {name})"))

    if count > len(names) and "*args" not in own.parameters:
        return _problem(label, f"takes {len(names)} of the {count} positional arguments that Megatron passes")
    for name, given in zip(names[:count], expected, strict=False):
        if name != given and (name in expected or given in names):
            return _problem(label, f"is passed {given} in the position of {name}", error="")
    accepted = {name.rstrip("=") for name in own.parameters}
    if "**kwargs" not in accepted and (extra := unless_patched(name for name in keywords if name not in accepted)):
        return _problem(label, f"does not take {extra}, which Megatron passes")
    offered = {*keywords, *(name.rstrip("=") for name in original.parameters)}
    required = (name for name in positional[count:] if name.isidentifier() and name not in offered)
    if missing := unless_patched(required):
        return _problem(label, f"requires {missing}, which Megatron does not pass")
    return True


def _is_complete(world: World, cls: Class) -> Outcome:
    """Whether the class can be instantiated."""
    bases = classes.lineage(world, cls)
    readable = classes.readable_bases(world, cls)
    if None in bases or not any(world.is_megatron(base.location) for base in readable):
        return None
    if not any(world.likely(parent) in _ABSTRACT_BASES for base in readable for parent in base.bases):
        return True
    members = {name: member for base in reversed(readable) for name, member in base.members.items()}
    lacking = [
        name
        for name, member in members.items()
        if isinstance(member, Function) and member.abstract and not any(classes.may_provide(b, name) for b in bases)
    ]
    return _problem(_short(cls), f"does not define the abstract {', '.join(lacking)}") if lacking else True
