"""The API of each tested release, as matrix/api_data/generate.py read it.

Each package has a file, which is read when the scanned code first needs it. It maps each module to its entries, and
each entry to its forms: `[releases as a bit mask, *record]`. The entry "" is the module itself, "C.x" a member of class
C, and "C#x" an attribute that only C's instances have.
"""

from __future__ import annotations

import functools
import gzip
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mcompat.scan.terms import Class, Function, InstanceOf, Module, Passed, Term, term_at
from mcompat.scan.values import BRIDGE_PACKAGE, CORE_PACKAGE, TRAINING_PACKAGE, Cover
from mcompat.scan.world import Modules, Project, World
from mcompat.versions.ranges import fit
from mcompat.versions.table import BRIDGE_ROWS, CORE_RELEASES, MEGATRON_BRIDGE

Record = list[Any]
Entries = dict[str, dict[str, Record]]  # one release: module, entry, record


class Api:
    def __init__(self, releases: list[str], modules: dict[str, dict[str, list[Record]]]) -> None:
        self.releases = releases
        self.modules = modules
        self._built: dict[tuple[str, str], Module | None] = {}

    @classmethod
    def merge(cls, releases: Mapping[str, Entries]) -> Api:
        modules: dict[str, dict[str, list[Record]]] = {}
        for index, entries in enumerate(releases.values()):
            for module, records in entries.items():
                for entry, record in records.items():
                    forms = modules.setdefault(module, {}).setdefault(entry, [])
                    if same := next((form for form in forms if form[1:] == record), None):
                        same[0] |= 1 << index
                    else:
                        forms.append([1 << index, *record])
        return cls(list(releases), modules)

    def write(self, path: Path) -> None:
        text = json.dumps({"releases": self.releases, "modules": self.modules}, sort_keys=True, separators=(",", ":"))
        path.write_bytes(gzip.compress(text.encode(), mtime=0))

    def records(self, release: str, module: str) -> dict[str, Record]:
        bit = 1 << self.releases.index(release)
        entries = self.modules.get(module, {})
        return {entry: form[1:] for entry, forms in entries.items() for form in forms if form[0] & bit}

    def entries(self, release: str) -> Entries:
        return {module: records for module in self.modules if (records := self.records(release, module))}

    def world(self, release: str, project: Project | None = None, covers: dict[str, Cover] | None = None) -> World:
        """This release of megatron.core, with the megatron.training and the megatron.bridge that go with it."""
        packages: dict[str, Modules] = {CORE_PACKAGE: functools.partial(self.module, release)}
        if release in CORE_RELEASES:
            packages[TRAINING_PACKAGE] = lambda name: load(TRAINING_PACKAGE).module(release, name)
        if bridge := bridge_for(release):
            packages[BRIDGE_PACKAGE] = lambda name: load(BRIDGE_PACKAGE).module(bridge, name)
        return World(release, packages, project or Project(), covers, lambda package: load(package).member_names)

    @functools.cached_property
    def member_names(self) -> set[str]:
        parts = (entry.replace("#", ".").rpartition(".") for entries in self.modules.values() for entry in entries)
        return {name for owner, _, name in parts if owner}

    def module(self, release: str, name: str) -> Module | None:
        if (release, name) not in self._built:
            records = self.records(release, name)
            self._built[release, name] = _build(name, records) if records else None
        return self._built[release, name]


def path_of(package: str) -> Path:
    return Path(__file__).with_name("data") / f"{package}.json.gz"


def load(package: str = CORE_PACKAGE) -> Api:
    return _read(path_of(package))


@functools.cache
def _read(path: Path) -> Api:
    return Api(**json.loads(gzip.decompress(path.read_bytes())))


def bridge_for(core: str) -> str | None:
    """The newest megatron-bridge that is tested with this megatron-core or an earlier one."""
    rows = [row for row in BRIDGE_ROWS if row.bridge == MEGATRON_BRIDGE and fit(core, f">={row.core}")]
    return rows[-1].version if rows else None


def _build(name: str, records: Mapping[str, Record]) -> Module:
    module = Module(name, open=records[""] == ["open"])
    terms = {entry: _term(f"{name}:{entry}", record) for entry, record in records.items() if entry}
    for entry, term in terms.items():
        parent, _, child = entry.rpartition("#" if "#" in entry else ".")
        if isinstance(cls := terms.get(parent), Class):
            (cls.attributes if "#" in entry else cls.members)[child] = term
        else:
            module.names[entry] = term
    return module


def _term(location: str, record: Record) -> Term | None:
    match record:
        case ["same", target]:
            return term_at(target)
        case ["instance", cls]:
            return InstanceOf(term_at(cls))
        case ["function", binding, parameters, returns, real, abstract, passed]:
            result, calls = (
                returns and InstanceOf(term_at(returns)),
                passed and Passed(passed[0], passed[1], tuple(passed[2:])),
            )
            return Function(
                location, tuple(parameters.split()), binding, result, real and term_at(real), abstract, calls
            )
        case ["class", bases, fields]:
            own_fields = None if fields is None else tuple(fields.split())
            return Class(location, tuple(base and term_at(base) for base in bases), fields=own_fields)
    return None
