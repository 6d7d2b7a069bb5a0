"""`mcompat checkpoint`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from mcompat.errors import UsageError

if TYPE_CHECKING:
    from mcompat.distcp.summary import Summary, Tensors, Verdict


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    inspect = actions.add_parser(
        "inspect",
        help="say which releases could have written it, what it holds and whether it loads here",
        epilog="Exits with 1 if it does not load here even with mcompat, and with 2 if it is damaged.",
    )
    inspect.add_argument("folder", type=Path, metavar="DIR")
    inspect.add_argument("--json", action="store_true", help="print JSON")
    convert = actions.add_parser("convert", help="write a copy that another release loads without mcompat")
    convert.add_argument("source", type=Path, metavar="SRC")
    convert.add_argument("destination", type=Path, metavar="DST", help="must not exist")
    convert.add_argument("--to", required=True, metavar="VERSION", help="the megatron-core release, such as 0.16")
    convert.add_argument(
        "--grad-dtype",
        choices=("float32", "bfloat16", "float16"),
        help="the type that the resumed run reduces gradients in; only for buckets going from 0.20 on to before it",
    )
    for action in (inspect, convert):
        action.add_argument(
            "--allow",
            action="append",
            default=[],
            metavar="MODULE.NAME",
            help="accept a class that is not on the allow-list; it is still never imported. May be repeated",
        )


def _size(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def _tensors(tensors: Tensors) -> str:
    if not tensors.count:
        return "none"
    return f"{tensors.count} tensors, {tensors.elements:,} elements, {' and '.join(tensors.dtypes)}"


def _verdict(verdict: Verdict) -> list[str]:
    return [{True: "loads", False: "does not load", None: "unknown"}[verdict.loads], *verdict.reasons]


def _print(summary: Summary) -> None:
    optimizers = [
        f"{one.place}: {one.format}"
        + (f", {one.chained} chained" if one.chained > 1 else "")
        + (f", at step {one.step}" if one.step is not None else "")
        for one in summary.optimizers
    ]
    rows = {
        "checkpoint": [f"{summary.path}: {_size(summary.bytes)} in {summary.files} shard files"],
        "written by": [f"megatron-core {', '.join(summary.written_by) or 'of no known release'}", *summary.evidence],
        "weights": [_tensors(summary.weights)],
        "optimizer": [_tensors(summary.optimizer_state), *optimizers],
        "other state": [f"{summary.objects} sharded objects; common keys: {', '.join(summary.common_keys) or 'none'}"],
        "installed": [f"megatron-core {summary.installed}" if summary.installed else "no megatron-core"],
        "with mcompat": _verdict(summary.with_mcompat),
        "without mcompat": _verdict(summary.without_mcompat),
    }
    for label, (first, *details) in rows.items():
        print(f"{label:17}{first}", *(f"{'':19}{detail}" for detail in details), sep="\n")


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[int], object]]:
    """A bar on a terminal; in a log, a line for each tenth."""
    if sys.stderr.isatty():
        from rich import console, progress

        columns = progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
        with progress.Progress(*columns, console=console.Console(stderr=True)) as bar:
            task = bar.add_task("converting", total=total)
            yield lambda count: bar.advance(task, count)
        return
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        if total and (done + count) * 10 // total > done * 10 // total:
            print(f"{(done + count) * 100 // total:3}% of {_size(total)}", file=sys.stderr, flush=True)
        done += count

    yield advance


def _inspect(args: argparse.Namespace) -> int:
    from mcompat.distcp.summary import summarize

    try:
        summary = summarize(args.folder, args.allow)
    except OSError as error:
        raise UsageError(f"{args.folder} cannot be read: {error}") from error
    if args.json:
        print(json.dumps(dataclasses.asdict(summary), indent=2))
    else:
        _print(summary)
    return int(summary.with_mcompat.loads is False)


def _convert(args: argparse.Namespace) -> int:
    from mcompat.distcp.convert import convert

    # A scheduler's SIGTERM then unwinds like Ctrl-C, which removes the partial copy.
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        plan = convert(args.source, args.destination, args.to, _progress, args.allow, args.grad_dtype)
    finally:
        signal.signal(signal.SIGTERM, previous)
    print(f"wrote {args.destination} for megatron-core {args.to}")
    for line in (*plan.changes, *(f"note: {note}" for note in plan.notes)):
        print(f"  {line}")
    return 0


def run(args: argparse.Namespace) -> int:
    return _inspect(args) if args.action == "inspect" else _convert(args)
