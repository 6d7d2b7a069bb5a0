"""What the manifest's patches supply on one release."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from mcompat.engine.patch import SUPPLYING_VERBS, Action, Patch
from mcompat.engine.plan import plan
from mcompat.engine.selection import Selection
from mcompat.scan.api import bridge_for
from mcompat.scan.terms import Class, term_at
from mcompat.scan.values import BRIDGE_PACKAGE, Cover, package_of
from mcompat.scan.world import World
from mcompat.versions.locate import Installed
from mcompat.versions.table import CORE, MEGATRON_BRIDGE


def covers(stock: World, patches: Sequence[Patch], selection: Selection) -> dict[str, Cover]:
    """Maps "module", "module:name", "module:Class.name" and "module:function(keyword)" to what supplies them.

    A patch that depends on another package is left out, since we cannot know what else will be installed. One for
    megatron-bridge counts for the names in megatron.bridge.
    """
    found = _covers(stock, patches, selection, {CORE: stock.release})
    if BRIDGE_PACKAGE in stock.project.packages_used and (bridge := bridge_for(stock.release)):
        with_bridge = _covers(stock, patches, selection, {CORE: stock.release, MEGATRON_BRIDGE: bridge})
        found |= {entry: cover for entry, cover in with_bridge.items() if package_of(entry) == BRIDGE_PACKAGE}
    return found


def _covers(stock: World, patches: Sequence[Patch], selection: Selection, versions: dict[str, str]) -> dict[str, Cover]:
    def lookup(package: str) -> Installed | None:
        return Installed(package, versions[package], "") if package in versions else None

    found: dict[str, Cover] = {}
    for patch, decision in zip(patches, plan(patches, selection, lookup), strict=True):
        for entry, source in _entries(patch, list(decision.actions)):
            # A name that stands for Megatron's own object is as good as that object.
            refuses = entry in patch.refuses and not (source and stock.is_megatron(source))
            found.setdefault(_where_defined(stock, entry), Cover(patch.id, refuses, source))
    return found


def _entries(patch: Patch, active: Sequence[Action]) -> Iterator[tuple[str, str | None]]:
    for action in active:
        yield from action.sources.items()
        if action.verb in SUPPLYING_VERBS:
            yield action.target, None
    for entry in (*patch.refuses, *patch.covers) if active else ():
        if any(action in active for action in _nearest_actions(patch, entry)):
            yield entry, None


def _nearest_actions(patch: Patch, entry: str) -> Sequence[Action]:
    """The actions whose ranges decide where `entry` holds: those on its object, else on its module, else all."""
    path = entry.partition("(")[0]
    on_module = [a for a in patch.actions if a.target.partition(":")[0] == path.partition(":")[0]]
    on_object = [a for a in on_module if f"{path}.".startswith(f"{a.target}.") or a.target == f"{path}.__init__"]
    return on_object or on_module or patch.actions


def _where_defined(stock: World, entry: str) -> str:
    """The entry under the name by which a world will look for it, whichever re-export the patch used."""
    path, parenthesis, keyword = entry.partition("(")
    if parenthesis:
        callee = stock.callee(stock.likely(term_at(path)))
        return f"{callee.locations[0]}({keyword}" if callee else entry
    owner, _, name = path.rpartition(".")
    cls = stock.likely(term_at(owner)) if ":" in owner else None
    return f"{cls.location}.{name}" if isinstance(cls, Class) else entry
