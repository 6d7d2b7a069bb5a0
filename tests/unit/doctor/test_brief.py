"""The default report fits a screen whatever the checks find, and loses nothing that needs action."""

import pytest

from mcompat.doctor import brief
from mcompat.doctor.records import SCHEMA, Finding, Package, Report, Step

WORDS = "a long sentence " * 40


def crowded(*findings):
    notes = [Finding(f"kind-{n % 30}", "note", f"subject-{n}", WORDS, [WORDS], WORDS, "run this") for n in range(140)]
    return Report(
        SCHEMA,
        "1.0",
        {"version": "3.12.1", "executable": "/opt/venv/bin/python", "platform": "linux"},
        {f"MCOMPAT_{n}": WORDS for n in range(9)},
        [Package(f"package-{n}", "1.0", f"/opt/{n}", "checkout" if n == 59 else "wheel") for n in range(60)],
        steps=[Step(f"import {n}", "ok", WORDS) for n in range(20)],
        findings=[*findings, *notes],
    )


def lines(report):
    return ["".join(piece for piece, _ in line) for line in brief.text(report)]


@pytest.mark.parametrize("columns", ["40", "80", "200"])
def test_a_healthy_install_gets_at_most_30_lines(columns, monkeypatch):
    monkeypatch.setenv("COLUMNS", columns)
    printed = lines(crowded())
    assert len(printed) <= 30
    assert printed[-2] == "No problem found: 0 errors, 0 warnings, 140 notes"
    assert "package-59==1.0 (checkout, /opt/59)" in " ".join(" ".join(printed).split())


def test_every_error_and_warning_is_shown_with_its_remedy():
    problems = [
        Finding("broken", severity, "x", f"summary-{n}", [f"evidence-{n}"], f"remedy-{n}", f"command-{n}")
        for n, severity in enumerate(["error", *["warning"] * 11])
    ]
    printed = lines(crowded(*problems))
    parts = {f"{part}-{n}" for part in ("summary", "evidence", "remedy", "command") for n in range(12)}
    assert parts <= set(" ".join(printed).split())
    assert printed[-2] == "Not ready: 1 error, 11 warnings, 140 notes"
