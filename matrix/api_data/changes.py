"""What a release changed, and whether the manifest's targets exist in it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from mcompat.engine.patch import SUPPLYING_VERBS, Action, Patch
from mcompat.engine.selection import Selection
from mcompat.scan import coverage
from mcompat.scan.api import Api, Record
from mcompat.scan.terms import Attr, Class, Function, term_at
from mcompat.scan.values import Problem, in_core
from mcompat.scan.world import World
from mcompat.versions.ranges import fit
from mcompat.versions.table import CORE


def changes(api: Api, old: str, new: str) -> Iterator[str]:
    """One line for each module, definition or parameter that came or went. What was only moved is no change."""
    for sign, release, other in (("-", old, new), ("+", new, old)):
        here, there = api.world(release), api.world(other)
        for module, records in api.entries(release).items():
            if isinstance(there.module(module), Problem):
                yield f"{sign} {module}"
                continue
            is_package = any(name.startswith(f"{module}.") for name in api.modules)
            for entry, record in records.items():
                if _is_api(entry, record, is_package):
                    yield from (f"{sign} {change}" for change in _lacking(here, there, f"{module}:{entry}"))


def _is_api(entry: str, record: Record, is_package: bool) -> bool:
    """Definitions, class members, and what a package re-exports; not what a module imports for its own use."""
    if "#" in entry or not record:
        return "." in entry and "#" not in entry
    return record[0] in ("function", "class") or (record[0] == "same" and is_package)


def _lacking(here: World, there: World, location: str) -> Iterator[str]:
    term = term_at(location)
    if isinstance(there.value(term), Problem):
        yield location
        return
    value = here.value(term)
    if isinstance(value, (Class, Function)) and value.location == location and not location.endswith(".__init__"):
        mine, theirs = here.callee(value), there.callee(there.value(term))
        if mine and theirs and mine.locations[0].startswith(location):
            own = value.fields if isinstance(value, Class) and value.fields is not None else mine.parameters
            kept = {name.rstrip("=") for name in (*theirs.parameters, "self", "cls", "*", "/")}
            if names := [name.rstrip("=") for name in own if name.rstrip("=") not in kept]:
                yield f"{location}({', '.join(names)})"


def missing_targets(api: Api, patches: Sequence[Patch]) -> Iterator[str]:
    """Each action that is in range on a release which lacks what the action changes."""
    everything = Selection(defaults=True, named=frozenset(patch.id for patch in patches))
    for release in api.releases:
        covers = coverage.covers(api.world(release), patches, everything)
        world = api.world(release, covers=covers)
        for patch in patches:
            for action in patch.actions:
                if all(fit(release, when.get(CORE, "")) for when in (patch.when, action.when)):
                    for location in filter(in_core, _needs(action)):
                        if not _exists(world, location):
                            yield f"{patch.id}: {release} has no {location}"


def _needs(action: Action) -> Iterator[str]:
    yield action.module
    yield from action.sources.values()
    module, _, path = action.target.partition(":")
    if action.verb not in SUPPLYING_VERBS:
        yield action.target
    elif "." in path:
        yield f"{module}:{path.rpartition('.')[0]}"


def _exists(world: World, location: str) -> bool:
    term = term_at(location)
    while not isinstance(world.value(term), Problem):
        if not isinstance(term, Attr):
            return True
        term = term.base
    return False
