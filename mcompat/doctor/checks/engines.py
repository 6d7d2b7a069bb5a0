"""Whether a rollout engine can share this environment with the core and the bridges."""

from __future__ import annotations

from collections.abc import Iterator

from packaging.specifiers import SpecifierSet

from mcompat.doctor.checks.fit import bridge_rows
from mcompat.doctor.checks.requirements import Bound, can_be_met, declared_bounds
from mcompat.doctor.environment import BRIDGES, ENGINES, Environment
from mcompat.doctor.records import Finding
from mcompat.versions.table import CORE, ENGINE_RELEASES, ERA_ROW

_PINNED = ("torch", "transformers")


def _needs(environment: Environment, holder: str) -> Iterator[Bound]:
    """What it declares, and what it leaves unsaid."""
    yield from (bound for bound in declared_bounds(environment, holder) if not bound.lifted_by)
    if holder == CORE:
        yield Bound(holder, "torch", SpecifierSet(f">={ERA_ROW.stack.torch}"), None)
    elif majors := [int(row.transformers.partition(".")[0]) for row in bridge_rows(environment, holder)]:
        yield Bound(holder, "transformers", SpecifierSet(f">={min(majors)}"), None)


def rollout_engines(environment: Environment) -> Iterator[Finding]:
    holders = [name for name in (CORE, *BRIDGES) if environment.has(name)]
    for engine in filter(environment.has, ENGINES):
        pins = [bound for bound in declared_bounds(environment, engine) if bound.package in _PINNED]
        clashes = {}
        for need in (need for holder in holders for need in _needs(environment, holder)):
            if not can_be_met([need, *(pin for pin in pins if pin.package == need.package)]):
                clashes[f"{environment.label(need.holder)} needs {need.package}{need.range}"] = need.package
        packages = " and ".join(dict.fromkeys(clashes.values() if clashes else (pin.package for pin in pins)))
        if clashes:
            verdict = f"pins a {packages} that does not fit: {next(iter(clashes))}"
        elif pins and holders:
            verdict = f"has pins on {packages} that fit {' and '.join(map(environment.label, holders))}"
        else:
            verdict = "is installed" if pins else "declares no pin on torch or transformers"
        tested = f"mcompat.rollout is tested with {engine} {ENGINE_RELEASES[engine]}"
        yield Finding(
            "engine",
            "note",
            engine,
            f"{environment.label(engine)} {verdict}.",
            [*(f"{engine} requires {pin.package}{pin.range}" for pin in pins), *clashes, tested],
            f"Install another release of {engine}, or give it an environment of its own."
            if clashes
            else "Send it weights with mcompat.rollout.sync_weights.",
        )
