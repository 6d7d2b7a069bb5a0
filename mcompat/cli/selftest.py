"""`mcompat selftest`."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import signal
import sys

from rich.console import Console
from rich.progress import Progress
from rich.text import Text

from mcompat.engine.selection import Selection
from mcompat.errors import UsageError
from mcompat.patches.manifest import PATCHES
from mcompat.selftest import launch
from mcompat.selftest.launch import Report, StageResult
from mcompat.selftest.layout import Layout
from mcompat.selftest.model import request

_KINDS = {"tp": "tensor", "pp": "pipeline", "dp": "data", "cp": "context"}


def configure(parser: argparse.ArgumentParser) -> None:
    for flag, kind in _KINDS.items():
        parser.add_argument(f"--{flag}", type=int, choices=(1, 2), default=1, help=f"{kind}-parallel size")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto", help="auto: a GPU if there is one")
    parser.add_argument(
        "--layers",
        choices=("auto", "local", "te"),
        default="auto",
        help="auto: te if a GPU has it, or with MCOMPAT_BACKEND",
    )
    parser.add_argument("--no-patches", action="store_true", help="show which stages fail without mcompat")
    parser.add_argument("--json", action="store_true", help="print the report as JSON; progress goes to stderr")
    parser.add_argument("--verbose", action="store_true", help="also print Megatron's output and the tracebacks")
    model = parser.add_argument_group("your own model")
    model.add_argument(
        "--model", metavar="PATH", help="load, compare, export and save this Hugging Face folder instead"
    )
    model.add_argument("--first-layers", type=int, metavar="N", help="take only its first N layers")
    model.add_argument("--ep", type=int, choices=(1, 2), default=1, help="expert-parallel size")
    model.add_argument("--bridge", choices=request.BRIDGES, help="the default is the first of these that is installed")
    model.add_argument("--trust-remote-code", action="store_true", help="run the Python files in the folder")


def _model(args: argparse.Namespace) -> request.Request | None:
    if args.model is None:
        if args.first_layers is not None or args.ep > 1 or args.bridge or args.trust_remote_code:
            raise UsageError("--first-layers, --ep, --bridge and --trust-remote-code need --model")
        return None
    if args.cp > 1 or args.layers != "auto":
        raise UsageError("--model takes neither --cp nor --layers; the bridge chooses the layers")
    return request.checked(args.model, args.bridge, args.first_layers, args.ep, args.trust_remote_code)


def _summary(stage: StageResult) -> str:
    if stage.error:
        # mcompat's own errors list the names at fault on further lines.
        is_ours = stage.error.startswith(("UsageError", "UnsupportedError"))
        return stage.error if is_ours else stage.error.splitlines()[0][:200]
    parts = [stage.metrics[name] for name in ("layers", "optimizer", "note") if name in stage.metrics]
    if "backend" in stage.metrics:
        parts.append(f"backend for TransformerEngine's spec: {stage.metrics['backend']}")
    for name, label in (("rewards", "reward"), ("losses", "loss")):
        if name in stage.metrics:
            parts.append(f"{label} {stage.metrics[name][0]:.4f} -> {stage.metrics[name][-1]:.4f}")
    if "difference" in stage.metrics:
        parts.append(f"within {stage.metrics['difference']:.0e}" if stage.metrics["difference"] else "exact")
    return ", ".join(parts)


class _Display:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._task = progress.add_task("importing", total=None)
        self._introduced = False
        self._shown = 0

    def __call__(self, report: Report, fraction: float) -> None:
        if report.device and not self._introduced:
            self._introduced = True
            versions = ", ".join(f"{name} {version}" for name, version in reversed(report.versions.items()))
            sizes = "".join(f", {name} {size}" for name, size in report.layout.items() if size > 1)
            patches = "" if report.patches else ", without patches"
            self._progress.console.print(Text(f"{versions}, on {report.device_description}{sizes}{patches}"))
        for stage in report.stages[self._shown :]:
            if stage.status == "not-run":
                self._progress.update(
                    self._task, description=stage.name, total=len(report.stages), completed=self._shown + fraction
                )
                break
            verdict = ("FAIL", "bold red") if stage.error else ("ok  ", "green")
            self._progress.console.print(Text.assemble(verdict, f" {stage.name:<22} {_summary(stage)}".rstrip()))
            self._shown += 1


def run(args: argparse.Namespace) -> int:
    model = _model(args)
    selection = Selection().with_environment(os.environ, PATCHES)
    device = "cpu" if args.device == "auto" and selection.env_cpu else args.device
    # The ranks have sessions of their own; leaving by an exception is what stops them.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    console = Console(stderr=args.json, soft_wrap=True, highlight=False)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        layout = Layout(**{flag: getattr(args, flag) for flag in _KINDS})._replace(dp=max(args.dp, args.ep))
        report, log = launch.run(layout, device, not args.no_patches, _Display(progress), args.layers, model)
    if args.verbose:
        print(log, file=sys.stderr)
    for name, reason in report.left_out.items():
        console.print(Text.assemble(("--  ", "dim"), f" {name:<22} left out: {reason}"))
    if report.error:
        console.print(Text(report.error))
    passed = sum(stage.status == "passed" for stage in report.stages)
    hint = "" if report.ok or args.verbose else "; --verbose shows the tracebacks"
    console.print(Text(f"{passed} of {len(report.stages)} stages passed in {report.seconds:.0f} s{hint}"))
    if args.json:
        print(json.dumps(dataclasses.asdict(report), indent=2))
    return 0 if report.ok else 1
