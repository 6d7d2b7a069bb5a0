"""For maintainers, through `nox -s api`: rebuild the API data from the wheels of the releases in the table."""

from __future__ import annotations

import argparse
import gc
import itertools
from collections.abc import Sequence
from pathlib import Path

from packaging.version import Version

from matrix.api_data import changes
from matrix.api_data.wheels import read_wheel
from mcompat.patches.manifest import PATCHES
from mcompat.scan import api
from mcompat.versions.table import CORE_RELEASES


def version(text: str) -> str:
    return str(Version(text))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="nox -s api --", description=__doc__)
    parser.add_argument("wheels", type=Path, help="a folder with a megatron-core wheel of each release")
    parser.add_argument("--check", action="store_true", help="fail if the data is out of date, and write nothing")
    parser.add_argument("--changes", metavar="VERSION", type=version, help="list its changes, and write nothing")
    args = parser.parse_args(argv)

    known = api.load() if api.DATA.exists() else api.Api([], {})
    releases = sorted({*CORE_RELEASES, *filter(None, [args.changes])}, key=Version)
    entries = {}
    for release in releases:
        if args.changes and release in known.releases:
            entries[release] = known.entries(release)
        elif wheel := next(args.wheels.glob(f"megatron_core-{release}-*.whl"), None):
            entries[release] = read_wheel(wheel, release)
        else:
            parser.error(f"{args.wheels} has no wheel of megatron-core {release}")
    data = api.Api.merge(entries)

    for previous, release in itertools.pairwise(releases):
        if release == args.changes or (known.releases and release not in known.releases):
            print(f"{release} against {previous}:", *changes.changes(data, previous, release), sep="\n")
    missing = list(dict.fromkeys(changes.missing_targets(data, PATCHES)))
    print("\n".join(missing) or f"Every target of the {len(PATCHES)} patches exists wherever it is in range.")

    if args.check and (data.releases, data.modules) != (known.releases, known.modules):
        print(f"{api.DATA.name} is out of date; run `nox -s api`.")
        return 1
    if not args.check and not args.changes:
        data.write(api.DATA)
        print(f"Wrote {api.DATA.name}: {len(releases)} releases, {api.DATA.stat().st_size // 1000} kB.")
    return 1 if missing else 0


if __name__ == "__main__":
    gc.set_threshold(100_000)
    raise SystemExit(main())
