"""Read a `--json` report back, in the forms in which shells, editors and job logs leave it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mcompat.doctor.records import SCHEMA
from mcompat.errors import UsageError

_HINT = "Write one with `mcompat doctor --json > report.json`."
_LARGEST = 64 * 2**20


def _read(path: str) -> str:
    try:
        with Path(path).open("rb") as file:
            data = file.read(_LARGEST + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > _LARGEST:
        raise UsageError(f"{path} is larger than {_LARGEST >> 20} MiB, so it is no doctor report. {_HINT}")
    try:
        return data.decode(json.detect_encoding(data))  # PowerShell's `>` writes UTF-16
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")  # the report itself is ASCII; this is for the lines around it


def _reports(text: str, path: str) -> Iterator[dict[str, Any]]:
    """Reports may stand among a container's banner, warnings or the fences of a Markdown block."""
    decoder, end = json.JSONDecoder(), 0
    first_error = None
    for start in re.finditer(r'\{\s*"(?:schema|findings|mcompat|packages|patches|python|settings|steps)"\s*:', text):
        if start.start() < end:
            continue
        try:
            value, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            first_error = first_error or error
        except RecursionError:
            raise UsageError(f"{path} is nested too deeply to be a doctor report. {_HINT}") from None
        else:
            if "schema" in value:
                yield value
    if first_error:
        raise UsageError(f"{path} is cut short or damaged at line {first_error.lineno}: {first_error.msg}. {_HINT}")


def load(path: str) -> dict[str, Any]:
    text = _read(path)
    reports = list(_reports(text, path))
    if not reports:
        raise UsageError(f"{path} {'holds no doctor report in JSON' if text.strip() else 'is empty'}. {_HINT}")
    if len(reports) > 1:
        raise UsageError(f"{path} holds {len(reports)} reports; save each in a file of its own")
    if reports[0]["schema"] != SCHEMA:
        raise UsageError(f"{path} has the schema {reports[0]['schema']!r}, and this mcompat reads {SCHEMA!r}. {_HINT}")
    return reports[0]
