"""`mcompat doctor`."""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
import signal
import sys

from mcompat.doctor import brief, job, render, terminal
from mcompat.doctor.collect import collect, guarded
from mcompat.doctor.environment import Environment
from mcompat.doctor.records import SEVERITIES, Report
from mcompat.doctor.redact import redacted
from mcompat.errors import UsageError
from mcompat.versions.table import CORE

_DEFAULT_TIMEOUT = 180


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def _module(text: str) -> str:
    if text.endswith(".py") or not all(part.isidentifier() for part in text.split(".")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a module's name; write it as in an import, without .py")
    return text


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 1 if a finding is an error, with 2 after a wrong call, and otherwise with 0."
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print JSON")
    formats.add_argument("--markdown", action="store_true", help="print Markdown for a bug report")
    parser.add_argument("-v", "--verbose", action="store_true", help="also print every path, patch and note")
    parser.add_argument(
        "--deep", action="store_true", help="also import everything, save and resume, in child processes"
    )
    parser.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        type=_module,
        metavar="MODULE",
        help="import your own module in a child process and report the patches' states there; may be repeated",
    )
    parser.add_argument(
        "--timeout", type=_seconds, metavar="SECONDS", help=f"limit for each child process (default {_DEFAULT_TIMEOUT})"
    )
    parser.add_argument(
        "--job",
        nargs="+",
        action="extend",
        metavar="KEY=VALUE|PATH",
        help="list the known faults that touch a job, given by its options (tp=2 cp=2 ...), config file or checkpoint",
    )
    parser.add_argument("--compare", nargs=2, metavar=("A.json", "B.json"), help="show how two --json reports differ")


def _announce(step: str) -> None:
    if sys.stderr.isatty():
        print(f"{step} ...", file=sys.stderr)


def _examine(args: argparse.Namespace) -> Report:
    environment = Environment(thorough=args.deep, job=job.read(args.job) if args.job else None)
    if args.job and not environment.installed(CORE):
        raise UsageError(f"--job checks a job against the installed {CORE}, and none is installed")
    report = collect(environment)
    if args.deep or args.modules:
        from mcompat.doctor.deep.steps import Examination

        # The children have sessions of their own; leaving by an exception is what stops them.
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
        examination = Examination(environment, report, args.timeout or _DEFAULT_TIMEOUT, _announce)
        with guarded(report, "the child processes"):
            if args.deep:
                examination.installed_stack()
            if args.modules:
                examination.own_modules(args.modules)
    report.findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))
    return redacted(report)


def _compare(args: argparse.Namespace) -> int:
    from mcompat.doctor import compare

    if args.deep or args.modules or args.job:
        raise UsageError("--compare reads two saved reports, so it does not go with --deep, --import or --job")
    changes, (first, second) = redacted(compare.compare(*args.compare)), args.compare
    if args.json:
        differences = [dataclasses.asdict(change) for change in changes]
        print(json.dumps({"schema": compare.SCHEMA, "a": first, "b": second, "differences": differences}, indent=2))
    elif args.markdown:
        terminal.write(compare.markdown(changes, first, second))
    else:
        terminal.show(compare.text(changes, first, second))
    return 0


def run(args: argparse.Namespace) -> int:
    if args.timeout and not (args.deep or args.modules):
        raise UsageError("--timeout limits the child processes of --deep and --import; add one of them")
    if args.compare:
        return _compare(args)
    report = _examine(args)
    if args.json:
        print(json.dumps(dataclasses.asdict(report), indent=2))
    elif args.markdown:
        terminal.write(render.markdown(report))
    else:
        terminal.show(render.text(report) if args.verbose else brief.text(report))
    return 1 if report.count("error") else 0
