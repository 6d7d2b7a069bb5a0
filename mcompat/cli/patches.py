"""`mcompat patches [ID]`."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from mcompat.doctor.environment import Environment
from mcompat.doctor.terminal import Line, plain, show, table
from mcompat.engine.patch import Patch
from mcompat.engine.plan import describe
from mcompat.engine.selection import parse_ids
from mcompat.engine.status import PatchStatus
from mcompat.errors import UsageError
from mcompat.patches.manifest import PATCHES
from mcompat.patches.symptoms import for_error

_SCHEMA = "mcompat-patches/1"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", nargs="*", metavar="ID", help="explain these patches instead of listing all")
    parser.add_argument(
        "--error", metavar="TEXT", help="explain the patches for this error; - reads a traceback from stdin"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def _summary(patch: Patch) -> str:
    """The first sentence of the documentation."""
    paragraph = " ".join(patch.doc.partition("\n\n")[0].split())
    return paragraph.partition(". ")[0].removesuffix(".") + "."


def _record(patch: Patch, status: PatchStatus) -> dict[str, Any]:
    return {
        "id": patch.id,
        "subject": patch.subject,
        "summary": _summary(patch),
        "doc": patch.doc,
        "symptom": patch.symptom,
        "when": dict(patch.when),
        "kind": patch.kind,
        "opt_in": patch.opt_in,
        "targets": list(dict.fromkeys(action.target for action in patch.actions)),
        "state": status.state,
        "reason": status.reason,
    }


def _listing(records: Sequence[dict[str, Any]]) -> Iterator[Line]:
    sizes = {key: max(len(record[key]) for record in records) for key in ("id", "kind", "state")}
    for subject, group in groupby(records, key=lambda record: record["subject"]):
        yield plain(subject, "bold")
        yield from table([[*(record[key].ljust(sizes[key]) for key in sizes), record["summary"]] for record in group])
    yield from (plain(), plain("`mcompat patches ID` explains a patch and its state here."))


def _explanations(records: Sequence[dict[str, Any]]) -> Iterator[Line]:
    for number, record in enumerate(records):
        yield from [plain()] * bool(number)
        yield from (plain(record["id"], "bold"), plain())
        yield from map(plain, [*record["doc"].splitlines(), ""])
        rows = [
            ["Symptom", record["symptom"]],
            ["Kind", record["kind"] + (", opt-in" if record["opt_in"] else "")],
            ["Releases", describe(record["when"]) or "any"],
            *(["" if row else "Targets", target] for row, target in enumerate(record["targets"])),
            ["State here", f"{record['state']}: {record['reason']}"],
        ]
        off = [] if record["opt_in"] else [["Turn off", f"MCOMPAT_DISABLE={record['id']}"]]
        yield from table(rows + off, indent="")


def _for_error(text: str, environment: Environment) -> list[str]:
    text = sys.stdin.buffer.read().decode(errors="replace") if text == "-" else text
    if not text.strip():
        raise UsageError("the text for --error is empty")
    found = [patch.id for patch in for_error(text, PATCHES)]
    return [id_ for id_ in found if environment.decisions[id_].status.state != "skipped"] or found


def run(args: argparse.Namespace) -> int:
    wanted = parse_ids(args.ids, PATCHES, "the arguments")
    if args.ids and not wanted:
        raise UsageError("the patch id is empty. `mcompat patches` lists the ids.")
    environment = Environment()
    if error := environment.settings[1]:  # the error for a wrong id in a variable sends people here
        print(f"mcompat patches: showing the states under default settings: {error}", file=sys.stderr)
    if args.error is not None:
        wanted = wanted.union(_for_error(args.error, environment))
        if not wanted:
            print("No patch is known for that error. Try `mcompat doctor --deep` and `mcompat scan`.", file=sys.stderr)
            return 1
    records = [_record(p, environment.decisions[p.id].status) for p in PATCHES if p.id in wanted or not wanted]
    if args.json:
        print(json.dumps({"schema": _SCHEMA, "patches": records}, indent=2))
    else:
        show(_explanations(records) if wanted else _listing(records))
    return 0
