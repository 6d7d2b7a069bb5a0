"""Read the API of one release of one package, without importing it."""

from __future__ import annotations

import ast
import io
import subprocess
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matrix.api_data.calls import Calls
from mcompat.scan.api import Entries, Record
from mcompat.scan.expressions import last_name
from mcompat.scan.reader import read_module
from mcompat.scan.sources import parse
from mcompat.scan.terms import Attr, Class, Function, Import, Module, Term, term_at
from mcompat.scan.values import Foreign, Instance, Value, package_of
from mcompat.scan.world import Modules, Project, World

Files = dict[str, bytes]  # by path, as in "megatron/core/utils.py"


def from_wheel(path: Path | io.BytesIO) -> Files:
    with zipfile.ZipFile(path) as wheel:
        names = (name for name in wheel.namelist() if name.endswith((".py", ".so")))
        return {name: wheel.read(name) if name.endswith(".py") else b"" for name in names}


def from_tag(checkout: Path, tag: str, folder: str) -> Files:
    command = ["git", "-C", str(checkout), "archive", "--format=zip", tag, folder]
    return from_wheel(io.BytesIO(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))


def read_package(package: str, files: Files, core: str, others: Mapping[str, Modules]) -> Entries:
    """`others` has the packages that this one builds on, at the megatron-core release `core`."""
    modules: dict[str, Module] = {}
    trees: dict[str, ast.Module] = {}
    forwards: dict[str, list[str]] = {}
    public: dict[str, list[str] | None] = {}
    for file, source in sorted(files.items()):
        name = file.partition(".")[0].removesuffix("/__init__").replace("/", ".")
        if package_of(name) != package:
            continue
        if file.endswith(".so"):
            modules[name] = Module(name, open=True)
        else:
            trees[name] = tree = parse(source, file)
            modules[name] = module = read_module([tree], name, file.endswith("/__init__.py"))
            module.uses.clear()
            module.open = b"globals()[" in source
            forwards[name], public[name] = _dynamic_names(module, tree), _all(tree)
        while package_of(name := name.rpartition(".")[0]) == package:  # some folders have no __init__.py
            modules.setdefault(name, Module(name))

    def complete(module: Module) -> Module:
        """Copy in what a star import or a forwarder brings."""
        stars, module.stars = module.stars, []
        for source in (*stars, *forwards.pop(module.name, ())):
            other = complete(modules[source]) if source in modules else Module(source, open=True)
            module.open |= other.open
            names = list(other.names)
            if source in stars:
                names = public.get(source) or [name for name in names if not name.startswith("_")]
            for name in names:
                module.names.setdefault(name, Attr(Import(source), name))
        return module

    for module in modules.values():
        complete(module)
    describer = _Describer(World(core, {**others, package: modules.get}, Project()), trees)
    return {name: describer.module(module) for name, module in modules.items()}


def _all(tree: ast.Module) -> list[str] | None:
    lists = [
        node.value
        for node in tree.body
        if isinstance(node, (ast.Assign, ast.AugAssign))
        and last_name(node.targets[0] if isinstance(node, ast.Assign) else node.target) == "__all__"
    ]
    return [text for node in lists for text in _texts(node)] or None


def _texts(node: ast.AST) -> list[str]:
    return [part.value for part in ast.walk(node) if isinstance(part, ast.Constant) and isinstance(part.value, str)]


def _dynamic_names(module: Module, tree: ast.Module) -> list[str]:
    """Add the names that the module's `__getattr__` serves. Returns the modules that it stands for."""
    understood, sources = False, []
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and node.name == "__getattr__":
            names = [text for part in ast.walk(node) if isinstance(part, ast.Compare) for text in _texts(part)]
            module.names.update(dict.fromkeys(names))
            understood = bool(names)
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
            if last_name(node.value) == "deprecated_module" and not node.value.keywords:
                understood, sources = True, _texts(node.value)
        elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "sys.modules[__name__]":
            real = module.names.get(last_name(node.value))
            if isinstance(real, Attr) and isinstance(real.base, Import):
                sources = [f"{real.base.module}.{real.name}"]
            else:
                module.open = True
    module.open |= "__getattr__" in module.names and not understood
    return sources


class _Describer:
    def __init__(self, world: World, trees: Mapping[str, ast.Module]) -> None:
        self._world = world
        self._calls = Calls(trees)
        self._handed_from = {
            inner: outer for outer, inner in self._calls.hands_to.items() if outer.endswith(".forward")
        }

    def module(self, module: Module) -> dict[str, Record]:
        records: dict[str, Record] = {"": ["open" if module.open else "module"]}
        for name in module.names:
            self._add(records, module.name, name, Attr(Import(module.name), name))
        return records

    def _add(self, records: dict[str, Record], module: str, entry: str, term: Term | None) -> None:
        value = self._world.likely(term)
        is_method = isinstance(value, Function) and "." in entry  # its name in another place would bind differently
        if not isinstance(value, (Class, Function)) or "#" in entry:
            cls = self._class_of(value)
            records[entry] = ["same", value.name] if isinstance(value, Module) else ["instance", cls] if cls else []
        elif value.location != f"{module}:{entry}" and not is_method and self._location(value):
            records[entry] = ["same", value.location]
        elif isinstance(value, Function):
            returns = self._class_of(self._world.likely(value.returns))
            real = self._real(value)
            behind = self._location(real) if real is not value else None
            passed = self._passed(real, f"{module}:{entry}")
            records[entry] = [
                "function",
                value.binding,
                " ".join(real.parameters),
                returns,
                behind,
                value.abstract,
                passed,
            ]
        else:
            bases = [self._location(self._world.likely(base)) for base in value.bases]
            records[entry] = ["class", bases, None if value.fields is None else " ".join(value.fields)]
            for name, member in value.members.items():
                self._add(records, module, f"{entry}.{name}", member)
            for name, attribute in value.attributes.items():
                if name not in value.members:
                    self._add(records, module, f"{entry}#{name}", attribute)

    def _real(self, function: Function) -> Function:
        """The function that takes `function`'s arguments: itself, or the one that it hands them to."""
        real = self._world.likely(function.forwards_to)
        # Some `forward` methods take keywords of their own out before they pass the rest on.
        return real if isinstance(real, Function) and not function.location.endswith(".forward") else function

    def _passed(self, function: Function, location: str) -> list[Any] | None:
        """A method that hands its arguments on to another shares that one's signature, and its callers."""
        inner = self._calls.hands_to.get(location)
        if inner and isinstance(real := self._world.likely(term_at(inner)), Function):
            function = real
        is_bound = "." in location.partition(":")[2] and function.binding != "static"
        outer = self._handed_from.get(location)
        passed = self._calls.passed(outer or location, function.parameters[is_bound:])
        return passed and ([outer, *passed[1:]] if outer else passed)

    def _class_of(self, value: Value) -> str | None:
        return self._location(value.cls) if isinstance(value, Instance) else None

    def _location(self, value: Value) -> str | None:
        """Where the value can be found again by name."""
        if isinstance(value, (Class, Function)):
            return value.location if self._world.likely(term_at(value.location)) is value else None
        return value.name if isinstance(value, Foreign) else None
