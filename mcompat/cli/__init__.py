"""The `mcompat` command. Each subcommand is a module with `configure(parser)` and `run(args) -> exit code`."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from mcompat import __version__
from mcompat.errors import MCompatError, UsageError

_COMMANDS = {
    "selftest": "train, sample, save and reload a tiny actor and critic on the installed Megatron",
    "doctor": "check the environment before a job starts",
    "patches": "list the patches, or explain one",
    "scan": "find what breaks in a source tree on another megatron-core release",
    "checkpoint": "inspect or convert a distributed checkpoint",
    "run": "run a command with the patches on in it and in all of its children",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="mcompat", description="Run one Megatron stack on many releases.")
    parser.add_argument("--version", action="version", version=f"mcompat {__version__}")
    commands = parser.add_subparsers(dest="subcommand", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary)
        if argv and argv[0] == name:  # load only the command that was asked for
            command = importlib.import_module(f"mcompat.cli.{name}")
            command.configure(subparser)
    args = parser.parse_args(argv)
    try:
        code: int = command.run(args)
        sys.stdout.flush()
    except MCompatError as error:
        print(f"mcompat {args.subcommand}: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except BrokenPipeError:  # as in `mcompat patches | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    return code
