"""`mcompat run -- COMMAND`: become the command, with the patches on in every Python process below it."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Mapping
from pathlib import Path

from mcompat._settings import unknown_names
from mcompat.engine.selection import Selection
from mcompat.errors import UsageError
from mcompat.patches.manifest import PATCHES

_SITE_HOOK = str(Path(__file__).resolve().parent / "site_hook")
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126  # as in a shell


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "mcompat run [-h] -- COMMAND [ARGUMENT ...]"
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="the program and its arguments")


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command or not command[0]:
        raise UsageError("give a command, as in `mcompat run -- torchrun --nproc-per-node 8 train.py`")
    for message in unknown_names(os.environ).values():
        print(f"mcompat run: {message}", file=sys.stderr)
    Selection().with_environment(os.environ, PATCHES)  # a mistyped setting stops the launch, not each worker

    # Python ignores these two, and the command would inherit that.
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGPIPE, signal.SIGXFSZ)}
    try:
        # No process of ours stays in between, so signals, the terminal and the exit code are the command's own.
        os.execvpe(command[0], command, _environment(os.environ))
    except OSError as error:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        hint = f"; try `mcompat run -- python {command[0]}`" if command[0].endswith(".py") else ""
        print(f"mcompat run: cannot start {command[0]!r}: {error.strerror}{hint}", file=sys.stderr)
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE


def _environment(environ: Mapping[str, str]) -> dict[str, str]:
    """The variable wakes the wheel's .pth file. The site hook serves interpreters that do not read that file."""
    inherited = environ["PYTHONPATH"].split(os.pathsep) if environ.get("PYTHONPATH") else []
    path = [_SITE_HOOK, *(entry for entry in inherited if entry != _SITE_HOOK)]
    return {**environ, "MCOMPAT_AUTO": "1", "PYTHONPATH": os.pathsep.join(path)}
