"""Wrapped lines for people, in colour on a terminal only."""

from __future__ import annotations

import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence

Line = Sequence[tuple[str, str]]  # pieces of text, each with a rich style

STYLES = {
    "error": "bold red",
    "warning": "bold yellow",
    "note": "cyan",
    "ok": "green",
    "applied": "green",
    "pending": "cyan",
    "failed": "bold red",
    "crashed": "bold red",
    "timed-out": "bold red",
    "replaced": "bold yellow",
}
_WIDEST = 120
_NARROWEST_TEXT = 40


def width() -> int:
    return min(shutil.get_terminal_size((_WIDEST, 0)).columns, _WIDEST)


def plain(text: str = "", style: str = "") -> Line:
    return [(text, style)]


def hanging(lead: Line, text: str) -> Iterator[Line]:
    """`text` after `lead`, wrapped to line up with its own start. Paths and ids stay whole."""
    indent = sum(len(piece) for piece, _ in lead)
    room = max(width() - indent, _NARROWEST_TEXT)
    for number, row in enumerate(textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False) or [""]):
        yield [*(plain(" " * indent) if number else lead), (row, "")]


def table(rows: Sequence[Sequence[str]], indent: str = "  ") -> Iterator[Line]:
    """Aligned columns, of which the last wraps."""
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    for *cells, last in rows:
        lead = [(cell.ljust(size), STYLES.get(cell.rstrip(), "")) for cell, size in zip(cells, widths, strict=False)]
        yield from hanging([(indent, ""), *lead], last)


def write(text: str) -> None:
    """Print, whatever the locale: a path or a child's output may hold any character."""
    encoding = sys.stdout.encoding or "ascii"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def show(lines: Iterable[Line]) -> None:
    if sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        try:
            from rich.console import Console
            from rich.text import Text
        except ImportError:  # the doctor is for broken environments
            pass
        else:
            console = Console()
            with console.capture() as captured:
                for line in lines:
                    console.print(Text.assemble(*line), soft_wrap=True)
            write(captured.get().removesuffix("\n"))
            return
    write("\n".join("".join(piece for piece, _ in line).rstrip() for line in lines))
