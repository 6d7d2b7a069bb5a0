"""A report as text or JSON."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from mcompat.scan.api import bridge_for
from mcompat.scan.findings import STATUSES, Finding, Report
from mcompat.scan.values import BRIDGE_PACKAGE
from mcompat.versions.table import CORE, CORE_RELEASES, MEGATRON_BRIDGE

SCHEMA = 1


def series(release: str) -> str:
    return ".".join(release.split(".")[:2])


def spans(releases: Collection[str]) -> str:
    """As in "0.11-0.16, 0.20"."""
    runs = [list(run) for inside, run in itertools.groupby(CORE_RELEASES, releases.__contains__) if inside]
    return ", ".join(series(run[0]) + (f"-{series(run[-1])}" if len(run) > 1 else "") for run in runs)


def as_json(report: Report) -> str:
    document = {
        "schema": SCHEMA,
        "passes": report.passes,
        "files": report.files,
        "uses": report.uses,
        "releases": {release: _counts(report, release) for release in report.releases},
        "bridges": {release: bridge_for(release) for release in report.releases},
        "findings": [dataclasses.asdict(finding) for finding in report.findings],
        "unread": [dataclasses.asdict(file) for file in report.unread],
    }
    return json.dumps(document, indent=2)


def as_text(report: Report) -> str:
    sections = [
        _findings(report),
        (f"{file.path}: not read: {file.reason}" for file in report.unread),
        _summary(report),
    ]
    return "\n\n".join(filter(None, map("\n".join, sections)))


def _counts(report: Report, release: str) -> dict[str, int]:
    counts = Counter(finding.status for finding in report.findings if finding.release == release)
    return {status: counts[status] for status in STATUSES}


def _findings(report: Report) -> Iterator[str]:
    """The worst come last, next to the summary. Across releases only they are listed, each once."""
    several = len(report.releases) > 1
    for status in STATUSES[:1] if several else reversed(STATUSES):
        releases: dict[Finding, list[str]] = {}
        for finding in report.findings:
            if finding.status == status:
                releases.setdefault(dataclasses.replace(finding, release=""), []).append(finding.release)
        for finding, failing in releases.items():
            verdict = status + (f" on {spans(failing)}" if several else "")
            notes = [f"works on {spans(finding.works_on) or 'no release'}"]
            notes += [f"patch {', '.join(finding.patches)}"] if finding.patches else []
            cell = f"cell {finding.cell}:" if finding.cell else ""
            yield f"{finding.path}:{cell}{finding.line}: {verdict}: {finding.message} ({'; '.join(notes)})"


def _summary(report: Report) -> Iterator[str]:
    if len(report.releases) > 1:
        rows: list[Sequence[object]] = [(CORE, *STATUSES)]
        rows += [(release, *_counts(report, release).values()) for release in report.releases]
        for first, *rest in rows:
            yield f"{first!s:<{len(CORE)}}" + "".join(f"{cell!s:>11}" for cell in rest)
    else:
        counts = _counts(report, report.releases[0])
        yield f"{CORE} {report.releases[0]}: " + ", ".join(f"{count} {status}" for status, count in counts.items())
    unread = f"; {len(report.unread)} not read" if report.unread else ""
    if BRIDGE_PACKAGE in report.packages:
        for bridge, group in itertools.groupby(report.releases, bridge_for):
            taken = f"is taken to be {bridge}" if bridge else "has no release, and was not checked"
            yield f"On {spans(list(group))}, {MEGATRON_BRIDGE} {taken}."
    packages = ", ".join(report.packages)
    yield f"Checked {_some(report.uses, 'use')} of {packages} in {_some(report.files, 'file')}{unread}."


def _some(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
