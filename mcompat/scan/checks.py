"""Whether one use works in one world, and whether the program gets there."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal

from mcompat.scan import facts, overrides
from mcompat.scan.classes import readable_bases
from mcompat.scan.terms import Attr, Call, Class, Import, Module, Succeeds, Use
from mcompat.scan.values import UNDECIDED, Callee, Cover, Instance, Known, Problem, Value

if TYPE_CHECKING:
    from mcompat.scan.world import World

# "absorbed": passes, as far as `*args` or `**kwargs` let us see. None: not Megatron's, or beyond static reading.
Outcome = Problem | Literal[True, "absorbed"] | None

_ERRORS = {"import": "ImportError", "attribute": "AttributeError", "keyword": "TypeError", "arguments": "TypeError"}


def check(world: World, use: Use) -> Outcome:
    if use.kind in ("import", "attribute"):
        return _lookup(world, use)
    if use.kind == "assignment":
        return _assignment(world, use)
    if use.kind == "override":
        return overrides.check(world, use)
    if use.kind == "check":
        passes = facts.truth(world.value(use.term))
        failure = Problem(
            "check", use.name, f"the code's own check stops it: {use.name}", "AssertionError", certain=False
        )
        return (True if passes.value else failure) if isinstance(passes, Known) else None
    call = use.term if use.kind == "arguments" and isinstance(use.term, Call) else None
    called = call.function if call else use.term
    function = world.likely(called)
    if call and isinstance(function, Cover) and function.refuses:
        name = called.name if isinstance(called, Attr) else use.name or "the callee"
        return Problem("call", name, f"{name} is only a stand-in, and refuses the call", "NotImplementedError")
    callee = world.callee(function)
    if callee is None or not any(map(world.is_megatron, callee.locations)):
        return None
    return _arguments(world, call, callee) if call else _keyword(world, use.name, callee)


def reaches(world: World, use: Use) -> bool | None:
    """False if a version branch leads around the use, and None if one might."""
    reached: bool | None = True
    for test, outcome in use.conditions:
        value = facts.truth(world.value(test))
        if isinstance(value, Known) and value.value != outcome:
            return False
        if value is UNDECIDED:
            reached = None
    return reached


def is_caught(problem: Problem, handlers: Iterable[frozenset[str]]) -> bool:
    names = {problem.error, "Exception", *(["ImportError"] if problem.error == "ModuleNotFoundError" else [])}
    return bool(problem.error) and any(names & handled for handled in handlers)


def succeeds(world: World, body: Succeeds) -> Value:
    result = None
    for use in body.uses:
        outcome = check(world, use) if use.kind in _ERRORS else None
        if outcome is None or reaches(world, use) is False:
            continue
        if not isinstance(outcome, Problem):
            # A handler for every exception may be there for any reason, unless it follows imports.
            if use.kind == "import" or _ERRORS[use.kind] in body.handled:
                result = Known(True, varies=True)
        elif is_caught(outcome, [body.handled]) and not is_caught(outcome, use.caught[body.depth :]):
            return Known(False, varies=True)
    return result


def _lookup(world: World, use: Use) -> Outcome:
    term = use.term
    if not isinstance(term, Attr):
        if not (isinstance(term, Import) and world.is_megatron(term.module)):
            return None
        module = world.value(term)
        return module if isinstance(module, Problem) else True
    if use.kind == "import" and isinstance(term.base, Import):
        if not world.is_megatron(term.base.module):
            return None
        name = f"{term.base.module}.{term.name}"
        if isinstance(module := world.value(term.base), Problem):
            return dataclasses.replace(module, name=name, message=f"cannot import {term.name}: {module.message}")
        if isinstance(world.value(term), Problem):
            return Problem("import", name, f"cannot import {term.name} from {term.base.module}", "ImportError")
        return True
    owner = world.likely(term.base)
    if not isinstance(owner, (Module, Class, Instance)):
        return None
    value = world.value(term)
    if isinstance(value, Problem):
        return value
    if isinstance(owner, Module):
        return world.is_megatron(owner.name) or None
    return _has(world, owner, term.name, value) or None


def _has(world: World, owner: Class | Instance, name: str, value: Value) -> bool:
    return isinstance(value, Cover) or any(
        name in b.members or name in b.attributes for b in readable_bases(world, owner)
    )


def _assignment(world: World, use: Use) -> Outcome:
    """Setting a field that the release lacks raises nothing, and does nothing."""
    owner = world.likely(use.term)
    if not isinstance(owner, Instance):
        return None
    if not any(world.is_megatron(base.location) and base.fields is not None for base in readable_bases(world, owner)):
        return None
    value = world.attribute(owner, use.name)
    if isinstance(value, Problem):
        return Problem("field", value.name, f"{value.message} to assign to", "", certain=False)
    return _has(world, owner, use.name, value) or None


def _label(callee: Callee) -> str:
    return callee.name.removesuffix(".__init__")


def _is_covered(world: World, callee: Callee, name: str) -> bool:
    return world.cover(*(f"{location}({name})" for location in callee.locations)) is not None


def _keyword(world: World, name: str, callee: Callee) -> Outcome:
    slash = callee.parameters.index("/") if "/" in callee.parameters else 0
    parameters, label = callee.parameters[slash:], _label(callee)
    if name in parameters or f"{name}=" in parameters or _is_covered(world, callee, name):
        return True
    if name in _names(callee.parameters[:slash]):  # `**kwargs` would take it, and the parameter would not get it
        return Problem("keyword", f"{label}({name})", f"{label}() takes {name} only by position", "TypeError")
    if "**kwargs" in parameters:
        return "absorbed"
    if callee.function is None:
        return Problem("field", f"{label}.{name}", f"{label} has no field {name}", "TypeError")
    return Problem("keyword", f"{label}({name})", f"{label}() takes no keyword {name}", "TypeError", callee.exact)


def _names(parameters: Iterable[str]) -> list[str]:
    return [parameter.rstrip("=") for parameter in parameters]


def _count_positional(parameters: Sequence[str]) -> int:
    return next((index for index, name in enumerate(parameters) if name.startswith("*")), len(parameters))


def _arguments(world: World, call: Call, callee: Callee) -> Outcome:
    if call.unpacks:
        return "absorbed"
    forms = [[parameter for parameter in callee.parameters if parameter != "/"]]
    outcome = _bind(world, call, callee, forms[0])
    if not isinstance(outcome, Problem):
        return outcome
    for start, parameters, entry in world.forms(callee):  # in the order of position: one patch may build on another
        start += callee.parameters[:1] == ("self",)
        for form in [[*earlier[:start], *parameters] for earlier in forms if _count_positional(earlier) >= start]:
            forms.append(form)
            if len(call.arguments) > start and not isinstance(_bind(world, call, callee, form), Problem):
                world.cover(entry)
                for name in _names(form[: len(call.arguments)]):  # a patch may refuse some values of these
                    _keyword(world, name, callee)
                return True
    return outcome


def _bind(world: World, call: Call, callee: Callee, parameters: Sequence[str]) -> Outcome:
    positional, given, label = _count_positional(parameters), len(call.arguments), _label(callee)

    def problem(message: str, error: str = "TypeError") -> Problem:
        return Problem("arguments", f"{label}()", f"{label}() {message}", error, certain=False)

    if given > positional and "*args" not in parameters:
        return problem(f"takes {positional} positional argument{'s' * (positional != 1)}, not {given}")
    filled, names = min(given, positional), _names(parameters[:positional])
    if twice := [name for name in names[:filled] if name in call.keywords]:
        return problem(f"gets {twice[0]} both by position and by keyword")
    for spelling, name in zip(call.spellings, names, strict=False):
        if spelling != name and spelling in names and spelling not in call.keywords:
            return problem(f"gets {spelling} in the position of {name}", error="")
    required = [name for name in parameters[filled:] if name.isidentifier() and name not in call.keywords]
    # A renamed parameter is reported once, as a keyword.
    unpatched = dataclasses.replace(callee, locations=())
    if any(isinstance(_keyword(world, name, unpatched), Problem) for name in call.keywords):
        return None
    if missing := [name for name in required if not _is_covered(world, callee, name)]:
        return problem(f"requires {', '.join(missing)}")
    return True
