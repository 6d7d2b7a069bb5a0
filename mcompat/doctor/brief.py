"""The default report: what is installed, what needs action, and a verdict.

Errors and warnings are never cut. All else shares one screen, however many packages and notes there are.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from mcompat.doctor import render
from mcompat.doctor.records import Finding, Package, Report
from mcompat.doctor.terminal import STYLES, Line, hanging, plain

SCREEN = 30
_FEW = 4  # more notes of one kind than this share an entry


def _entry(label: str, text: str, most: int, style: str = "bold") -> list[Line]:
    lines = list(itertools.islice(hanging(plain(f"{label:<11}", style), text), most + 1)) if text else []
    return lines if len(lines) <= most else [*lines[: most - 1], [*lines[most - 1], (" ...", "")]]


def _is_published(package: Package) -> bool:
    return package.kind == "wheel" and not package.commit


def _package(package: Package) -> str:
    place = "" if _is_published(package) else f" ({render.origin(package)}, {package.path})"
    return f"{package.name}=={package.version or 'unknown'}{place}"


def _installed(report: Report) -> Iterator[Line]:
    packages = map(_package, sorted(report.packages, key=_is_published))
    steps = (f"{step.name}: {step.outcome}" + f" ({step.detail})" * bool(step.detail) for step in report.steps)
    yield from _entry("Python", f"{report.python['version']} {report.python['executable']}", 2)
    yield from _entry("Packages", ", ".join([*packages, f"mcompat=={report.mcompat}"]), 7)
    yield from _entry("Settings", " ".join(f"{name}={value}" for name, value in report.settings.items()), 3)
    yield from _entry("Patches", render.states(report.patches) or "unknown", 2)
    yield from _entry("Ran", "; ".join(steps), 5)


def _notes(notes: Iterable[Finding]) -> Iterator[list[Line]]:
    """A note needs no action, so it gets its summary alone. The rarest kinds come first."""
    kinds = defaultdict(list)
    for note in notes:
        kinds[note.id].append(note)
    for kind in sorted(kinds.values(), key=len):
        texts = [f"{note.summary} [{note.id}]" for note in kind]
        if len(kind) > _FEW:
            texts = [f"{kind[0].id}: {', '.join(dict.fromkeys(note.subject for note in kind))}"]
        yield from (_entry("  note", text, 2, STYLES["note"]) for text in texts)


def _within(room: int, entries: Iterable[Sequence[Line]]) -> Iterator[Line]:
    for entry in entries:
        if len(entry) <= room:
            room -= len(entry)
            yield from entry


def text(report: Report) -> Iterator[Line]:
    head = [*_installed(report), plain()]
    foot = [render.verdict(report), plain("`mcompat doctor --verbose` has every path, patch and note.")]
    notes = _notes(finding for finding in report.findings if finding.severity == "note")
    yield from head
    if shown := list(_within(SCREEN - len(head) - len(foot) - 1, notes)):
        yield from (*shown, plain())
    for finding in reversed(report.findings):  # the gravest come last, where a terminal still shows them
        if finding.severity != "note":
            yield from (*render.finding_lines(finding), plain())
    yield from foot
