"""Give terms their values on one release, as published or with the patches on."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field

from mcompat.scan import checks, classes, facts, probes
from mcompat.scan.terms import (
    Attr,
    Call,
    Choice,
    Class,
    Const,
    Function,
    Import,
    InstanceOf,
    Lineage,
    Module,
    Op,
    Succeeds,
    Super,
    Term,
    term_at,
)
from mcompat.scan.values import (
    CORE_PACKAGE,
    PACKAGES,
    UNDECIDED,
    Callee,
    Cover,
    Foreign,
    Instance,
    Known,
    Maybe,
    Problem,
    Value,
    package_of,
)

Modules = Callable[[str], Module | None]
# What a value rests on: the patches that supplied a part of it, and None if the release was consulted at all.
Trail = set[Cover | None]

_FORM = re.compile(r"\((\d+): (.*)\)$")
_MODULE_ATTRIBUTES = ("__name__", "__file__", "__path__", "__doc__", "__dict__", "__spec__", "__package__")


@dataclass
class Project:
    """The scanned code, and the values that are the same on every release."""

    module: Modules = lambda name: None
    own_packages: Container[str] = ()  # those of Megatron's that are being scanned themselves
    values: dict[Term, Value] = field(default_factory=dict)
    attributes_read: set[str] = field(default_factory=set)
    packages_used: set[str] = field(default_factory=set)


class World:
    """`packages` finds the modules of each package of Megatron's for which there is data on this release."""

    def __init__(
        self,
        release: str,
        packages: Mapping[str, Modules],
        project: Project,
        covers: dict[str, Cover] | None = None,
        member_names: Callable[[str], Container[str]] = lambda package: (),
    ) -> None:
        self.release = release
        self.project = project
        self.covers = covers or {}
        self._packages = {name: find for name, find in packages.items() if name not in project.own_packages}
        self._prefixes = tuple(name + mark for name in self._packages for mark in ".:")
        self._member_names = member_names
        self._values: dict[Term, tuple[Value, Trail]] = {}
        self._trail: Trail = set()

    def is_megatron(self, location: str) -> bool:
        return location.startswith(self._prefixes) or location in self._packages

    def is_member_somewhere(self, name: str) -> bool:
        """Of any class in any release."""
        return any(name in self._member_names(package) for package in self.project.packages_used)

    def new_trail(self) -> Trail:
        """A set that collects what the values asked for from now on rest on."""
        self._trail = set()
        return self._trail

    def consult(self) -> None:
        """Note that the value being computed depends on the release."""
        self._trail.add(None)

    def cover(self, *locations: str) -> Cover | None:
        cover = next((self.covers[location] for location in locations if location in self.covers), None)
        if cover:
            self._trail.add(cover)
        return cover

    def forms(self, callee: Callee) -> list[tuple[int, list[str], str]]:
        """The patches' entries "function(N: a, b=)": from position N on, these parameters are accepted too."""
        prefixes = tuple(f"{location}(" for location in callee.locations)
        matches = (_FORM.search(entry) for entry in self.covers if entry.startswith(prefixes))
        return sorted((int(match[1]), match[2].split(", "), match.string) for match in matches if match)

    def value(self, term: Term | None) -> Value:
        """The term's value, with a `Problem` only if the term's own last step fails."""
        if term is None or isinstance(term, (Class, Function)):
            return term
        if term in self.project.values:
            return self.project.values[term]
        if term not in self._values:
            outer, self._trail = self._trail, set()
            self._values[term] = (None, set())  # ends a cycle
            try:
                value = self._compute(term)
            finally:
                del self._values[term]
                trail, self._trail = self._trail, outer
            if not trail:
                self.project.values[term] = value
                return value
            self._values[term] = (value, trail)
        value, trail = self._values[term]
        self._trail |= trail
        return value

    def likely(self, term: Term | None) -> Value:
        """The value on the path where the term holds a real object."""
        value = self.value(term)
        return value.value if isinstance(value, Maybe) else None if isinstance(value, Problem) else value

    def _compute(self, term: Term) -> Value:
        match term:
            case Attr(base, name):
                owner = self.value(base)
                if isinstance(owner, Maybe):
                    value = self.attribute(owner.value, name)
                    return Maybe(value) if isinstance(value, (Module, Class, Function)) else value
                return self.attribute(owner, name)
            case Const(value):
                return Known(value)
            case Call():
                return self._call(term)
            case Import(module):
                return self.module(module)
            case Op(name, operands):
                return facts.operate(name, [self.value(operand) for operand in operands])
            case Choice():
                return self._choose(term)
            case InstanceOf(cls):
                named = self.likely(cls)
                return Instance(named) if isinstance(named, Class) else None
            case Super(cls):
                return Instance(cls, skip=1, exact=True)
            case Lineage(cls):
                return Known(classes.linearize(self, cls))
            case Succeeds():
                return checks.succeeds(self, term)
        return None

    def _choose(self, choice: Choice) -> Value:
        test = facts.truth(self.value(choice.test))
        if not isinstance(test, Known):
            return facts.merge(self.value(choice.then), self.value(choice.otherwise), test)
        value = self.value(choice.then if test.value else choice.otherwise)
        return Known(value.value, varies=True) if isinstance(value, Known) else value

    def module(self, name: str) -> Value:
        package = package_of(name)
        if package not in PACKAGES or package in self.project.own_packages:
            return Foreign(name) if name == "megatron" else self.project.module(name) or Foreign(name)
        self.consult()
        self.project.packages_used.add(package)
        if package not in self._packages:
            return Foreign(name)
        if found := self._packages[package](name):
            return found
        if cover := self.cover(name):
            return self.module(cover.source) if cover.source else Module(name)
        parent = name
        while parent := parent.rpartition(".")[0]:
            if parent in self.covers and (source := self.covers[parent].source) and self.cover(parent):
                return self.module(source + name[len(parent) :])
        return Problem("import", name, f"no module {name}", "ModuleNotFoundError")

    def attribute(self, owner: Value, name: str) -> Value:
        if isinstance(owner, Module):
            return self._module_attribute(owner, name)
        if isinstance(owner, (Class, Instance)):
            return probes.fields(self, owner) if name == "__dataclass_fields__" else classes.member(self, owner, name)
        if isinstance(owner, Foreign):
            dotted = f"{owner.name}.{name}"
            return self.module(dotted) if owner.name == "megatron" else Foreign(dotted)
        if isinstance(owner, Known):
            return facts.attribute(owner, name)
        is_stand_in = isinstance(owner, Cover) and owner.refuses  # whose methods refuse too
        return owner if owner is UNDECIDED or is_stand_in else None

    def _module_attribute(self, module: Module, name: str) -> Value:
        if name == "__version__" and module.name in (CORE_PACKAGE, f"{CORE_PACKAGE}.package_info"):
            return Known(self.release, varies=True)
        term = module.names.get(name)
        own_submodule = (
            isinstance(term, Attr)
            and isinstance(term.base, Import)
            and (term.base.module, term.name) == (module.name, name)
        )
        if name in module.names and not own_submodule:
            return self.settled(term)
        if isinstance(submodule := self.module(f"{module.name}.{name}"), Module):
            return submodule
        for star in reversed(module.stars):
            if star != module.name and (value := self.settled(Attr(Import(star), name))):
                return value
        if not self.is_megatron(module.name) or module.open or name in _MODULE_ATTRIBUTES:
            return None
        missing = Problem("attribute", f"{module.name}.{name}", f"{module.name} has no {name}", "AttributeError")
        return self.supplied(f"{module.name}:{name}") or missing

    def settled(self, term: Term | None) -> Value:
        """A definition's own failure is reported where it stands, not at each place that names it."""
        value = self.value(term)
        return None if isinstance(value, Problem) else value

    def supplied(self, *locations: str) -> Value:
        cover = self.cover(*locations)
        if cover and cover.source and self.is_megatron(cover.source):
            return self.value(term_at(cover.source)) or cover
        return cover

    def callee(self, value: Value) -> Callee | None:
        """What a call of `value` runs."""
        if isinstance(value, Class):
            value = self.attribute(classes.construct(self, value), "__init__")
        elif isinstance(value, Instance):
            call = self.attribute(value, "__call__")
            hands_on = isinstance(call, Callee) and classes.hands_on(self, call.function)
            value = (None if hands_on else call) or self.attribute(value, "forward")
        if isinstance(value, Function):
            return classes.callee(self, value)
        return value if isinstance(value, Callee) else None

    def _call(self, call: Call) -> Value:
        function = self.likely(call.function)
        if isinstance(function, Class):
            return classes.construct(self, function)
        arguments = [self.value(argument) for argument in call.arguments]
        if isinstance(function, Foreign) and function.name in probes.PROBES:
            return probes.PROBES[function.name](self, arguments) if arguments and not call.unpacks else None
        if isinstance(function, (Foreign, Known)):
            return facts.call(function, arguments)
        callee = self.callee(function) if isinstance(function, (Function, Callee)) else None
        result = self.settled(callee.function.returns) if callee and callee.function else None
        if isinstance(result, Known) and not result.varies:
            result = None  # a subclass or a decorator may return something else
        return result or (UNDECIDED if function is UNDECIDED or probes.looks_like_one(self, arguments) else None)
