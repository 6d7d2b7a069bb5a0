"""Compare reports of `mcompat selftest --json`: `python -m matrix.agreement FIRST.json OTHER.json ...`."""

from __future__ import annotations

import json
import sys
from pathlib import Path

TOLERANCE = 1e-4


def curves(stages: list[dict]) -> dict[tuple[str, str, int], float]:
    """Every loss and reward, by stage, name and step."""
    return {
        (stage["name"], name, step): value
        for stage in stages
        for name, values in stage["metrics"].items()
        if isinstance(values, list)
        for step, value in enumerate(values)
    }


def gap(report: dict, first: dict) -> float:
    ours, theirs = curves(report["stages"]), curves(first["stages"])
    return max((abs(ours[key] - theirs[key]) for key in ours.keys() & theirs.keys()), default=float("nan"))


def holds(reports: list[dict]) -> bool:
    return all(report["ok"] and gap(report, reports[0]) <= TOLERANCE for report in reports)


def table(reports: list[dict]) -> str:
    lines = ["| megatron-core | Device | Stages passed | Seconds | Largest gap to the first row |", "|---" * 5 + "|"]
    for report in reports:
        passed = sum(stage["status"] == "passed" for stage in report["stages"])
        cells = [
            report["versions"]["megatron-core"],
            report["device_description"],
            f"{passed} of {len(report['stages'])}",
        ]
        lines.append("| " + " | ".join([*cells, f"{report['seconds']:.0f}", f"{gap(report, reports[0]):.1e}"]) + " |")
    return "\n".join(lines)


if __name__ == "__main__":
    given = [json.loads(Path(path).read_text()) for path in sys.argv[1:]]
    print(table(given))
    sys.exit(not holds(given))
