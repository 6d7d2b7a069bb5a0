"""What the doctor collects. `dataclasses.asdict` of a `Report` is the `--json` output."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from mcompat.engine.status import PatchStatus

SCHEMA = "mcompat-doctor/1"

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")

Kind = Literal["wheel", "editable", "checkout", "folder"]
Outcome = Literal["ok", "failed", "crashed", "timed-out", "skipped"]


@dataclass(frozen=True)
class Package:
    """The copy of a package that an import would load."""

    name: str
    version: str | None
    path: str
    kind: Kind
    commit: str | None = None
    modified: bool | None = None  # None: not looked at
    url: str | None = None


@dataclass(frozen=True)
class Finding:
    """`id` names the kind of problem and `subject` the package, patch or step that has it."""

    id: str
    severity: Severity
    subject: str
    summary: str
    evidence: Sequence[str] = ()
    remedy: str = ""
    command: str | None = None


@dataclass(frozen=True)
class Step:
    """One child process of `--deep`."""

    name: str
    outcome: Outcome
    detail: str = ""
    seconds: float = 0.0


@dataclass
class Report:
    schema: str
    mcompat: str
    python: dict[str, str]
    settings: dict[str, str]
    packages: list[Package] = field(default_factory=list)
    patches: list[PatchStatus] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def count(self, severity: Severity) -> int:
        return sum(finding.severity == severity for finding in self.findings)
