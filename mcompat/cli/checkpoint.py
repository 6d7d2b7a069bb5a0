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

_EITHER = "a checkpoint, or the folder of a run, for its latest step"


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    inspect = actions.add_parser(
        "inspect",
        help="say which releases could have written it, what it holds and whether it loads here",
        epilog="Exits with 1 if it does not load here even with mcompat, and with 2 if it is damaged.",
    )
    inspect.add_argument("folder", type=Path, metavar="DIR", help=_EITHER)
    inspect.add_argument("--checksums", action="store_true", help="read every byte, even of more than 1 GB")
    inspect.add_argument("--json", action="store_true", help="print JSON")
    convert = actions.add_parser("convert", help="write a copy that another release loads without mcompat")
    convert.add_argument("source", type=Path, metavar="SRC", help=_EITHER)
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


def _text(summary: Summary) -> str:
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
        "checked": summary.checked,
        "not checked": summary.not_checked,
        "installed": [f"megatron-core {summary.installed}" if summary.installed else "no megatron-core"],
        "with mcompat": _verdict(summary.with_mcompat),
        "without mcompat": _verdict(summary.without_mcompat),
    }
    return "\n".join(f"{label:17}" + f"\n{'':19}".join(lines) for label, lines in rows.items())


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
    from mcompat.distcp.runs import checkpoints_in
    from mcompat.distcp.summary import summarize

    try:
        summaries = [summarize(folder, args.allow, args.checksums) for folder in checkpoints_in(args.folder)]
    except OSError as error:
        raise UsageError(f"{args.folder} cannot be read: {error}") from error
    if args.json:
        records = list(map(dataclasses.asdict, summaries))
        print(json.dumps(records if records[1:] else records[0], indent=2))
    else:
        print("\n\n".join(map(_text, summaries)))
    return int(any(summary.with_mcompat.loads is False for summary in summaries))


@contextlib.contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """A scheduler's termination or a closed terminal then acts like Ctrl-C, which removes the partial copy."""

    def unwind(number: int, frame: object) -> None:
        for other in previous:  # a shell passes its own hang-up on, and a second one would interrupt the removal
            signal.signal(other, signal.SIG_IGN)
        sys.exit(128 + number)

    # `nohup` ignores the hang-up, and that stays.
    heeded = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.getsignal(number) for number in heeded}
    try:
        for number in previous:
            signal.signal(number, unwind)
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _convert(args: argparse.Namespace) -> int:
    from mcompat.distcp.convert import convert

    with _unwinding_on_signals():
        plan = convert(args.source, args.destination, args.to, _progress, args.allow, args.grad_dtype)
    print(f"wrote {args.destination} for megatron-core {args.to} from {plan.source.folder}")
    for line in (*plan.changes, *(f"note: {note}" for note in plan.notes)):
        print(f"  {line}")
    return 0


def run(args: argparse.Namespace) -> int:
    return _inspect(args) if args.action == "inspect" else _convert(args)
