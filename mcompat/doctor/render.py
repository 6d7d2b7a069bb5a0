"""A whole report as text for a terminal, or as Markdown for a bug tracker."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import get_args

from mcompat.doctor.records import SEVERITIES, Finding, Package, Report
from mcompat.doctor.terminal import STYLES, Line, hanging, plain, table
from mcompat.engine.status import PatchStatus, State

_SHORT_COMMIT = 10
_VERDICTS = {"error": "Not ready", "warning": "Read the warnings before a launch", "ok": "No problem found"}

# In these states the reasons differ only in the targets that they name, which would fill pages.
_COMMON_REASONS = {
    "pending": "each applies when its module is imported, if the code there needs it",
    "applied": "patched in a child process",
    "not-needed": "the probe found nothing to fix",
}


def origin(package: Package) -> str:
    commit = f" at {package.commit[:_SHORT_COMMIT]}" if package.commit else ""
    return package.kind + commit + (", modified" if package.modified else "")


def _package_rows(report: Report) -> list[list[str]]:
    rows = [["python", report.python["version"], report.python["platform"], report.python["executable"]]]
    for package in report.packages:
        place = package.path + (f" from {package.url}" if package.url else "")
        rows.append([package.name, package.version or "unknown", origin(package), place])
    return rows


def _step_rows(report: Report) -> list[list[str]]:
    return [[step.name, step.outcome, f"{step.seconds:.1f} s", step.detail] for step in report.steps]


def states(patches: Sequence[PatchStatus]) -> str:
    number = Counter(status.state for status in patches)
    return ", ".join(f"{number[state]} {state}" for state in get_args(State) if number[state])


def counts(report: Report) -> str:
    pairs = ((report.count(severity), severity) for severity in SEVERITIES)
    return ", ".join(f"{count} {severity}{'' if count == 1 else 's'}" for count, severity in pairs)


def verdict(report: Report) -> Line:
    worst = next((severity for severity in ("error", "warning") if report.count(severity)), "ok")
    return plain(f"{_VERDICTS[worst]}: {counts(report)}", STYLES[worst])


def _with_kind(status: PatchStatus) -> str:
    return status.id if status.kind == "compatibility" else f"{status.id} [{status.kind}]"


def _patch_lines(patches: Sequence[PatchStatus]) -> Iterator[Line]:
    """Patches with the same state and reason share an entry."""
    for state in get_args(State):
        by_reason = defaultdict(list)
        for status in patches:
            if status.state == state:
                by_reason[_COMMON_REASONS.get(state, status.reason)].append(_with_kind(status))
        for reason, ids in by_reason.items():
            yield from hanging([(f"  {state:<12}", STYLES.get(state, ""))], f"{', '.join(ids)} ({reason})")


def finding_lines(finding: Finding) -> Iterator[Line]:
    margin = " " * 11
    yield from hanging([(f"  {finding.severity:<9}", STYLES[finding.severity])], f"{finding.summary} [{finding.id}]")
    for line in finding.evidence:
        # Indented lines come from a traceback, and are easier to read whole.
        yield from [plain(f"{margin}  {line}")] if line.startswith(" ") else hanging(plain(margin + "- "), line)
    yield from hanging(plain(margin), finding.remedy)
    if finding.command:
        yield [(margin + "  ", ""), (finding.command, "bold")]  # never wrapped, so that it can be pasted


def text(report: Report) -> Iterator[Line]:
    yield plain(f"Packages (mcompat {report.mcompat})", "bold")
    yield from table(_package_rows(report))
    if report.settings:
        yield from (plain(), plain("Settings", "bold"))
        yield from (plain(f"  {name}={value}") for name, value in report.settings.items())
    yield from (plain(), plain(f"Patches ({states(report.patches) or 'unknown'})", "bold"))
    yield from _patch_lines(report.patches)
    if report.steps:
        yield from (plain(), plain("Child processes", "bold"))
        yield from table(_step_rows(report))
    yield from (plain(), plain("Findings", "bold"))
    for finding in reversed(report.findings):  # the gravest come last, where a terminal still shows them
        yield from finding_lines(finding)
        yield plain()
    yield verdict(report)


def _escape(text: str) -> str:
    return re.sub(r"([\\|<*_\[])", r"\\\1", text).replace("\n", " ")


def _prose(text: str) -> str:
    """Escape all but what is already between backticks."""
    return "`".join(part if number % 2 else _escape(part) for number, part in enumerate(text.split("`")))


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    return ["| " + " | ".join(map(_escape, row)) + " |" for row in (header, ["---"] * len(header), *rows)] + [""]


def _fenced(lines: Sequence[str], language: str) -> list[str]:
    fence = "`" * max([3, *(len(run) + 1 for line in lines for run in re.findall("`+", line))])
    return [fence + language, *lines, fence, ""] if lines else []


def markdown(report: Report) -> str:
    lines = [f"## mcompat {report.mcompat} doctor: {counts(report)}", ""]
    lines += markdown_table(["Package", "Version", "Origin", "Location"], _package_rows(report))
    lines += _fenced([f"{name}={value}" for name, value in report.settings.items()], "text")
    if report.steps:
        lines += markdown_table(["Child process", "Outcome", "Time", "Detail"], _step_rows(report))
    for finding in report.findings:
        lines += [f"**{finding.severity}** `{finding.id}`: {_prose(finding.summary)}", ""]
        lines += [*_fenced(finding.evidence, "text"), _prose(finding.remedy), ""]
        lines += _fenced([finding.command] if finding.command else [], "sh")
    lines += [f"<details><summary>Patches: {states(report.patches)}</summary>", ""]
    lines += markdown_table(
        ["Patch", "Kind", "State", "Reason"], [[s.id, s.kind, s.state, s.reason] for s in report.patches]
    )
    return "\n".join([*lines, "</details>"])
