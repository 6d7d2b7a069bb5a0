"""How two saved reports differ."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from mcompat.doctor import saved
from mcompat.doctor.render import markdown_table
from mcompat.doctor.terminal import Line, hanging, plain, table
from mcompat.errors import UsageError

SCHEMA = "mcompat-doctor-compare/1"

_SECTIONS = ("python", "packages", "settings", "patches", "steps", "findings")
_Facts = dict[tuple[str, str], str]


@dataclass(frozen=True)
class Change:
    """`a` or `b` is None where that report has no such entry."""

    section: str
    name: str
    a: str | None
    b: str | None


def _facts(report: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    yield from (("python", key, report["python"][key]) for key in ("version", "platform", "executable"))
    yield "packages", "mcompat", report["mcompat"]
    for package in report["packages"]:
        name = package["name"]
        yield "packages", name, package["version"] or "unknown"
        for key in ("kind", "commit", "modified", "url", "path"):
            yield "packages", f"{name} {key}", package[key]
    yield from (("settings", name, value) for name, value in report["settings"].items())
    yield from (("patches", p["id"], p["state"] + (" (late)" if p["late"] else "")) for p in report["patches"])
    yield from (("steps", step["name"], step["outcome"]) for step in report["steps"])
    for finding in report["findings"]:
        yield "findings", f"{finding['id']} ({finding['subject']})", f"{finding['severity']}: {finding['summary']}"


def _load(path: str) -> _Facts:
    report = saved.load(path)
    try:
        return {(section, str(name)): str(value) for section, name, value in _facts(report) if value is not None}
    except KeyError as error:
        raise UsageError(f"{path} is not a whole doctor report: the field {error} is missing") from None
    except (TypeError, AttributeError) as error:
        raise UsageError(f"{path} is not a doctor report: a field has the wrong type ({error})") from None


def compare(first: str, second: str) -> list[Change]:
    a, b = _load(first), _load(second)
    changes = []
    for section, name in sorted({**a, **b}, key=lambda key: _SECTIONS.index(key[0])):
        left, right = a.get((section, name)), b.get((section, name))
        package, _, detail = name.partition(" ")
        if section == "packages" and detail and not all((section, package) in facts for facts in (a, b)):
            continue  # one line says that the package is absent
        if section == "findings" and left and right and left.partition(":")[0] == right.partition(":")[0]:
            continue  # the same finding, worded with each side's versions
        if left != right:
            changes.append(Change(section, name, left, right))
    return changes


def text(changes: Sequence[Change], first: str, second: str) -> Iterator[Line]:
    yield from (plain(f"A: {first}"), plain(f"B: {second}"), plain())
    for section, group in groupby(changes, key=lambda change: change.section):
        yield plain(section.capitalize(), "bold")
        if section == "findings":
            for change in group:
                yield plain(f"  {change.name}")
                for side, value in (("A", change.a), ("B", change.b)):
                    yield from (
                        hanging(plain(f"    {'in' if change.a and change.b else 'only in'} {side}: "), value)
                        if value
                        else ()
                    )
        else:
            yield from table([[change.name, f"{change.a or 'none'} -> {change.b or 'none'}"] for change in group])
        yield plain()
    yield plain(f"{len(changes)} difference{'' if len(changes) == 1 else 's'}", "bold")


def markdown(changes: Sequence[Change], first: str, second: str) -> str:
    rows = [[change.section, change.name, change.a or "none", change.b or "none"] for change in changes]
    return "\n".join(markdown_table(["Section", "Name", first, second], rows)).rstrip() if rows else "No differences."
