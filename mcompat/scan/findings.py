"""Check each use on every release, as published and with the patches on, and keep those that fail."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from mcompat.engine.patch import Patch
from mcompat.engine.selection import Selection
from mcompat.scan import api, checks, coverage
from mcompat.scan.sources import Sources, Unread
from mcompat.scan.terms import Attr, Class, Module, Use
from mcompat.scan.values import CORE_PACKAGE, PACKAGES, Instance, Problem, Value
from mcompat.scan.world import Project, World

Status = Literal["uncovered", "limited", "covered", "guarded"]
STATUSES: tuple[Status, ...] = ("uncovered", "limited", "covered", "guarded")


@dataclass(frozen=True)
class Finding:
    path: str
    line: int
    release: str
    status: Status
    kind: str
    name: str
    message: str
    works_on: tuple[str, ...]
    patches: tuple[str, ...]
    cell: int | None = None  # in a notebook, where `line` counts from the start of the cell


@dataclass(frozen=True)
class Report:
    releases: Sequence[str]
    files: int
    uses: int
    findings: Sequence[Finding]
    unread: Sequence[Unread]
    packages: Sequence[str] = (CORE_PACKAGE,)

    @property
    def passes(self) -> bool:
        uncovered = any(finding.status == "uncovered" for finding in self.findings)
        return not uncovered and not any(file.mentions_megatron for file in self.unread)


class _Trial(NamedTuple):
    outcome: checks.Outcome
    reached: bool | None
    patches: tuple[str, ...]
    limited: bool

    @property
    def problem(self) -> Problem | None:
        return self.outcome if isinstance(self.outcome, Problem) and self.reached is not False else None


def scan(sources: Sources, releases: Sequence[str], patches: Sequence[Patch], selection: Selection) -> Report:
    project = Project(sources.module, sources.own_packages)
    scanner = _Scanner(project, patches, selection)
    uses: list[tuple[str, Module, Use]] = []
    files = 0
    for path, module in sources.modules():
        files += 1
        project.attributes_read |= module.attributes_read
        try:
            uses += [(path, module, use) for use in module.uses if scanner.concerns_megatron(use)]
        except RecursionError:
            sources.unread.append(Unread(path, "nested too deeply", mentions_megatron=True))
    packages = [name for name in PACKAGES if name == CORE_PACKAGE or name in project.packages_used]
    findings: dict[Finding, None] = {}
    checked = 0
    for path, module, use in uses:
        try:
            outcomes = scanner.outcomes(use)
            checked += True in outcomes.values() if use.kind == "override" else any(outcomes.values())
            findings.update(dict.fromkeys(scanner.findings(path, module, use, outcomes, releases)))
        except RecursionError:
            sources.unread.append(Unread(path, f"line {use.line} is nested too deeply", mentions_megatron=True))
    ordered = sorted(findings, key=lambda finding: (finding.path, finding.cell or 0, finding.line))
    return Report(releases, files, checked, ordered, sources.unread, packages)


class _Scanner:
    def __init__(self, project: Project, patches: Sequence[Patch], selection: Selection) -> None:
        data = api.load()
        self._project, self._patches, self._selection = project, patches, selection
        self._stock = {release: data.world(release, project) for release in data.releases}
        self._patched: dict[str, World] = {}
        self._any = self._stock[data.releases[-1]]
        self._assigned: dict[str, list[Use]] = {}

    def concerns_megatron(self, use: Use) -> bool:
        if use.kind == "assignment":
            self._assigned.setdefault(use.name, []).append(use)
        trail = self._any.new_trail()
        checks.check(self._any, use)
        return bool(trail)

    def outcomes(self, use: Use) -> dict[str, checks.Outcome]:
        return {release: checks.check(world, use) for release, world in self._stock.items()}

    def findings(
        self, path: str, module: Module, use: Use, outcomes: dict[str, checks.Outcome], releases: Sequence[str]
    ) -> Iterator[Finding]:
        works_on = tuple(release for release, outcome in outcomes.items() if outcome in (True, "absorbed"))
        if len(works_on) == len(outcomes):
            return
        if use.kind == "assignment" and all(checks.reaches(self._stock[r], use) is False for r in works_on):
            return  # the program fills the field in where it is missing
        for release in releases:
            if outcomes[release] is True:
                continue
            stock, patched = _try(self._stock[release], use), _try(self._patched_world(release), use)
            problem = patched.problem or stock.problem
            if problem is None or not ((problem.certain and use.certain) or True in outcomes.values()):
                continue
            failing = patched if patched.problem else stock
            status: Status = "uncovered" if patched.problem else "limited" if patched.limited else "covered"
            if failing.reached is None or checks.is_caught(problem, use.caught) or self._program_supplies(release, use):
                status = "guarded"
            ids = () if patched.problem and problem.kind != "call" else patched.patches
            cell, line = module.place(use.line)
            yield Finding(path, line, release, status, problem.kind, problem.name, problem.message, works_on, ids, cell)

    def _patched_world(self, release: str) -> World:
        if release not in self._patched:
            covers = coverage.covers(self._stock[release], self._patches, self._selection)
            self._patched[release] = api.load().world(release, self._project, covers)
        return self._patched[release]

    def _program_supplies(self, release: str, use: Use) -> bool:
        """Whether the program itself sets the attribute that `use` reads."""
        if use.kind != "attribute" or not isinstance(use.term, Attr):
            return False
        world = self._stock[release]
        owner = world.likely(use.term.base)

        def may_be_owner(other: Value) -> bool:
            return (
                other is owner
                if isinstance(owner, (Module, Class))
                else isinstance(other, (Instance, Class, type(None)))
            )

        setters = self._assigned.get(use.term.name, ())
        return any(may_be_owner(world.likely(s.term)) and checks.reaches(world, s) is not False for s in setters)


def _try(world: World, use: Use) -> _Trial:
    trail = world.new_trail()
    outcome = checks.check(world, use)
    reached: bool | None = True
    if isinstance(outcome, Problem) or not any(trail):
        detour = world.new_trail()
        reached = checks.reaches(world, use)
        if reached is False:
            trail = detour
    covers = [cover for cover in trail if cover]
    return _Trial(outcome, reached, tuple(sorted({c.patch for c in covers})), any(c.refuses for c in covers))
