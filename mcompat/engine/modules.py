"""Actions that supply a whole module which the installed release lacks.

They run when the module's parent is imported. A parent that is a namespace package, or is itself supplied, runs no
code to hook: name another module in `after`.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from mcompat.engine.actions import When, load
from mcompat.engine.journal import Journal
from mcompat.engine.patch import Action, Probe
from mcompat.versions.locate import find_spec

_supplying: list[_Supplier] = []


class _Supplier:
    """Finder and loader of one module. It sits last on sys.meta_path, so a real module always wins."""

    def __init__(self, name: str) -> None:
        self.name = name

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name == self.name else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def join(self) -> None:
        # A moved package goes first, or its submodules would be found on the real path and run a second time.
        position = 0 if isinstance(self, _Moved) else len(sys.meta_path)
        sys.meta_path = [*sys.meta_path[:position], self, *sys.meta_path[position:]]

    def withdraw(self) -> None:
        _supplying.remove(self)
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        parent, _, child = self.name.rpartition(".")
        if sys.modules.pop(self.name, None) is not None and parent in sys.modules:
            vars(sys.modules[parent]).pop(child, None)


class _Provided(_Supplier):
    def __init__(self, name: str, names: Mapping[str, str]) -> None:
        super().__init__(name)
        self.names = names

    def exec_module(self, module: ModuleType) -> None:
        def __getattr__(name: str) -> Any:
            if name not in self.names:
                raise AttributeError(f"module {self.name!r}, supplied by mcompat, has no attribute {name!r}")
            return load(self.names[name])

        vars(module).update(__getattr__=__getattr__, __all__=list(self.names))


class _Moved(_Supplier):
    def __init__(self, name: str, real: str) -> None:
        super().__init__(name)
        self.real = real

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name != self.name and not (name.startswith(self.name + ".") and find_spec(self._real_name(name))):
            return None
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def _real_name(self, name: str) -> str:
        return self.real + name[len(self.name) :]

    def create_module(self, spec: ModuleSpec) -> None:
        # Returning the real module would let importlib overwrite its `__spec__`.
        importlib.import_module(self._real_name(spec.name))

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = sys.modules[self._real_name(module.__name__)]

    def withdraw(self) -> None:
        for name in [name for name in sys.modules if name.startswith(self.name + ".")]:
            del sys.modules[name]
        super().withdraw()


def restore_suppliers() -> None:
    """After another tool has restored sys.meta_path."""
    for supplier in _supplying:
        if supplier not in sys.meta_path:
            supplier.join()


def _supply(
    verb: str,
    name: str,
    make: Callable[[], _Supplier],
    sources: Mapping[str, str],
    needed: Probe | None,
    when: When,
    after: str | None,
) -> Action:
    def install(parent: ModuleType, journal: Journal) -> None:
        supplier = make()
        _supplying.append(supplier)
        supplier.join()
        journal.on_undo(supplier.withdraw)

    def probe(parent: ModuleType) -> bool:
        spec = find_spec(name)
        supplied = spec is not None and isinstance(spec.loader, _Supplier)
        return (spec is None or supplied) and (needed is None or needed(parent))

    return Action(verb, after or name.rpartition(".")[0], name, install, probe, when or {}, sources=sources)


def alias_module(
    name: str, real: str, *, needed: Probe | None = None, when: When = None, after: str | None = None
) -> Action:
    """Make the missing module `name`, and its submodules, the same objects as `real` and its submodules."""
    return _supply("alias-module", name, lambda: _Moved(name, real), {name: real}, needed, when, after)


def provide_module(
    name: str, names: Mapping[str, str], *, needed: Probe | None = None, when: When = None, after: str | None = None
) -> Action:
    """Supply a missing module or package. `names` maps each attribute to a target that is imported on first use."""
    sources = {f"{name}:{attribute}": source for attribute, source in names.items()}
    return _supply("provide-module", name, lambda: _Provided(name, names), sources, needed, when, after)
