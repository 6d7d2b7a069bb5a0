"""`mcompat scan PATH_OR_PACKAGE --to VERSION`."""

from __future__ import annotations

import argparse
import gc
import os
import sys

from mcompat.engine.selection import Selection
from mcompat.errors import UsageError
from mcompat.patches.manifest import PATCHES
from mcompat.scan import render
from mcompat.scan.findings import scan
from mcompat.scan.sources import MAX_BYTES, Sources
from mcompat.versions.ranges import parse
from mcompat.versions.table import CORE, CORE_RELEASES


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        f"Files over {MAX_BYTES:,} bytes are not read. Exits with 1 if a finding is uncovered, "
        "or if a file that mentions Megatron was not read."
    )
    parser.add_argument(
        "targets", nargs="+", metavar="PATH_OR_PACKAGE", help="a file, a notebook, a folder or an import name"
    )
    parser.add_argument("--to", required=True, metavar="VERSION", help=f"a {CORE} release, such as 0.16, or `all`")
    parser.add_argument("--exclude", action="append", default=[], metavar="GLOB", help="leave out files or folders")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    releases = _releases(args.to)
    selection = Selection(defaults=True).with_environment(os.environ, PATCHES)
    gc.disable()  # the terms live to the end, and each collection would walk all of them again
    try:
        report = scan(Sources(args.targets, args.exclude), releases, PATCHES, selection)
    finally:
        gc.freeze()
        gc.enable()
    text = render.as_json(report) if args.json else render.as_text(report)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))  # a file's name may be in any encoding
    return 0 if report.passes else 1


def _releases(wanted: str) -> tuple[str, ...]:
    if wanted.strip().lower() == "all":
        return CORE_RELEASES
    version = parse(wanted)
    for release in CORE_RELEASES:
        if version and render.series(release) == f"{version.major}.{version.minor}":
            if str(version) not in (release, render.series(release)):
                print(f"mcompat scan: using {release}, the tested release of that series", file=sys.stderr)
            return (release,)
    raise UsageError(f"--to {wanted!r}: there is API data for {CORE} {render.spans(CORE_RELEASES)}; name one, or `all`")
