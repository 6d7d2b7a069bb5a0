"""Which tests `nox -s quick` runs for a change to some patches."""

from __future__ import annotations

import subprocess
from collections.abc import Iterator, Sequence

import nox

from matrix import bridges
from matrix.environments import ROOT
from matrix.reference import in_range
from mcompat.engine import Patch
from mcompat.patches.manifest import PATCHES
from mcompat.versions.ranges import fit
from mcompat.versions.table import BRIDGE_ROWS, CORE_RELEASES

_CONTRACT = "tests/core/contract/test_contract.py"


def _uncommitted() -> list[Patch]:
    """The patches of each subject whose code or tests differ from the last commit."""
    status = subprocess.run(["git", "status", "--porcelain", "-uall"], cwd=ROOT, capture_output=True, text=True).stdout
    return [p for p in PATCHES if f"mcompat/patches/{p.subject}/" in status or f"tests/core/{p.subject}/" in status]


def _core_tests(patches: Sequence[Patch]) -> list[str]:
    """The subjects' own tests, and any others that name one of the patches."""
    subjects, names = {patch.subject for patch in patches}, [f'"{patch.id}"' for patch in patches]
    return [
        str(file.relative_to(ROOT))
        for file in sorted((ROOT / "tests" / "core").rglob("test_*.py"))
        if file.parent.name in subjects or any(map(file.read_text().__contains__, names))
    ]


def jobs(session: nox.Session) -> Iterator[list[str]]:
    """On the oldest and the newest release in range, and on one row for the bridges."""
    if unknown := set(session.posargs) - {patch.id for patch in PATCHES}:
        session.error(f"no patch has the id {', '.join(sorted(unknown))}; `mcompat patches` lists them")
    patches = [patch for patch in PATCHES if patch.id in session.posargs] or _uncommitted()
    rows = [r for r in BRIDGE_ROWS if any(r.bridge in p.when and fit(r.version, p.when[r.bridge]) for p in patches)]
    if rows:
        yield [f"bridges({bridges.name(rows[-1])})"]
    patches = [patch for patch in patches if not any(row.bridge in patch.when for row in BRIDGE_ROWS)]
    releases = [core for core in CORE_RELEASES if any(in_range(patch, core) for patch in patches)]
    for core in dict.fromkeys(releases[:1] + releases[-1:]):
        contracts = [f"{_CONTRACT}::test_contract[{patch.id}]" for patch in patches if in_range(patch, core)]
        yield [f"core({core})", *_core_tests(patches), *contracts]
    if not rows and not releases:
        yield [f"core({CORE_RELEASES[-1]})", _CONTRACT]
