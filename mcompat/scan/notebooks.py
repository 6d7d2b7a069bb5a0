"""Get the Python out of a Jupyter notebook's cells, each line staying where it is."""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Iterator

# Cell magics whose body is Python. `%%writefile train.py` is how a notebook gets a script for torchrun.
_PYTHON_BODY = re.compile(r"%%((time|timeit|capture|prun|debug|memit|python3?|px)\b|(write)?file\b.*\.py['\"]?\s*$)")
_TIMED = re.compile(r"^(\s*(?:[\w.,() ]+=\s*)?)%(?:time|timeit|prun|memit)(?:\s+-[nrpls]\s*\d+|\s+-\w+)*\s+")
_BARE = "pip|conda|uv|cd|ls|cat|pwd|mkdir|rm|cp|mv|env|run|load_ext|autoreload|matplotlib"  # IPython adds the `%`
_COMMAND = re.compile(rf"^(\s*)(?:[\w.,() ]+=\s*)?(?:!(?!=)|%[A-Za-z]|\?|[\w.*]+\?\??\s*$|(?:{_BARE})\s+[\w~$./-])")


def cells(content: bytes) -> Iterator[tuple[int, str]]:
    """The source of each code cell, with its number among all cells. Raises ValueError, with the cause."""
    try:
        notebook = json.loads(content)
    except ValueError as error:
        raise ValueError(f"not a notebook, or a damaged one: {error}") from None
    try:
        metadata = notebook.get("metadata") or {}
        language = (metadata.get("kernelspec") or {}).get("language") or "python"
        if not language.lower().startswith(("python", "ipython")):
            raise ValueError(f"a notebook in {language}")
        sheets = notebook.get("worksheets") or [notebook]  # format 3 has worksheets, and says `input` for `source`
        for number, cell in enumerate((cell for sheet in sheets for cell in sheet["cells"]), 1):
            if cell["cell_type"] == "code":
                yield number, "".join(cell["input" if "input" in cell else "source"])
    except (AttributeError, KeyError, TypeError):
        raise ValueError("not a notebook: it has no list of cells with their sources") from None


def without_magics(source: str) -> str:
    """For a cell that is not plain Python: IPython's own lines become `pass`."""
    lines = textwrap.dedent(re.sub(r"\r\n?", "\n", source)).split("\n")
    header, continued = True, False
    for index, line in enumerate(lines):
        if header and line.startswith("%%"):
            if not _PYTHON_BODY.match(line):
                return ""
            lines[index] = ""
            continue
        header = header and not line.strip()
        lines[index] = line = _TIMED.sub(r"\1", line)
        if command := None if continued else _COMMAND.match(line):
            lines[index] = f"{command[1]}pass"
        elif continued:
            lines[index] = ""
        continued = bool(command or continued) and line.endswith("\\")
    return "\n".join(lines)
