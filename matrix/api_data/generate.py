"""For maintainers, through `nox -s api`: rebuild the API data from the wheels of the releases in the table."""

from __future__ import annotations

import argparse
import functools
import gc
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

from packaging.version import Version

from matrix.api_data import changes
from matrix.api_data.wheels import Files, from_tag, from_wheel, read_package
from mcompat.patches.manifest import PATCHES
from mcompat.scan import api
from mcompat.scan.values import BRIDGE_PACKAGE, CORE_PACKAGE, TRAINING_PACKAGE
from mcompat.versions.table import BRIDGE_ROWS, CORE, CORE_RELEASES, MEGATRON_BRIDGE


def version(text: str) -> str:
    return str(Version(text))


class _Missing(Exception):
    pass


def _wheel(folder: Path, package: str, release: str) -> Files:
    if wheel := next(folder.glob(f"{package.replace('-', '_')}-{release}-*.whl"), None):
        return from_wheel(wheel)
    raise _Missing(f"{folder} has no wheel of {package} {release}")


def _known(package: str) -> api.Api:
    return api.load(package) if api.path_of(package).exists() else api.Api([], {})


def _core(folder: Path, only: str | None) -> api.Api:
    """With `only`, the other releases are taken from the data."""
    known = _known(CORE_PACKAGE)
    return api.Api.merge(
        {
            release: known.entries(release)
            if only and release in known.releases
            else read_package(CORE_PACKAGE, _wheel(folder, CORE, release), release, {})
            for release in sorted({*CORE_RELEASES, *filter(None, [only])}, key=Version)
        }
    )


def _training(folder: Path, core: api.Api, checkout: Path | None) -> api.Api:
    """Wheels hold it from 0.17. For the releases before, it is read at their tags, or else kept as it is."""
    known, entries = _known(TRAINING_PACKAGE), {}
    for release in CORE_RELEASES:
        files = _wheel(folder, CORE, release)
        if "megatron/training/__init__.py" not in files:
            if checkout is None and release not in known.releases:
                raise _Missing(f"the wheel of {release} has no megatron.training; give --checkout")
            files = from_tag(checkout, f"core_v{release}", "megatron/training") if checkout else {}
        others = {CORE_PACKAGE: functools.partial(core.module, release)}
        entries[release] = read_package(TRAINING_PACKAGE, files, release, others) if files else known.entries(release)
    return api.Api.merge(entries)


def _bridge(folder: Path, data: Mapping[str, api.Api]) -> api.Api:
    entries = {}
    for row in (row for row in BRIDGE_ROWS if row.bridge == MEGATRON_BRIDGE):
        others = {package: functools.partial(each.module, row.core) for package, each in data.items()}
        entries[row.version] = read_package(BRIDGE_PACKAGE, _wheel(folder, row.bridge, row.version), row.core, others)
    return api.Api.merge(entries)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="nox -s api --", description=__doc__)
    parser.add_argument("wheels", type=Path, help="a folder with a wheel of each megatron-core and megatron-bridge")
    parser.add_argument("--checkout", type=Path, help="a clone of Megatron-LM with its tags, for megatron.training")
    parser.add_argument("--check", action="store_true", help="fail if the data is out of date, and write nothing")
    parser.add_argument("--changes", metavar="VERSION", type=version, help="list its changes, and write nothing")
    args = parser.parse_args(argv)

    before = _known(CORE_PACKAGE).releases
    try:
        data = {CORE_PACKAGE: (core := _core(args.wheels, args.changes))}
        if not args.changes:
            data[TRAINING_PACKAGE] = _training(args.wheels, core, args.checkout)
            data[BRIDGE_PACKAGE] = _bridge(args.wheels, data)
    except _Missing as error:
        parser.error(str(error))

    stale = [] if args.changes else [name for name, new in data.items() if new.modules != _known(name).modules]
    for package in stale:
        path = api.path_of(package)
        if args.check:
            print(f"{path.name} is out of date; run `nox -s api`.")
        else:
            data[package].write(path)
            print(f"Wrote {path.name}: {len(data[package].releases)} releases, {path.stat().st_size // 1000} kB.")
    for previous, release in itertools.pairwise(core.releases):
        if release == args.changes or (before and release not in before):
            print(f"{release} against {previous}:", *changes.changes(core, previous, release), sep="\n")
    missing = list(dict.fromkeys(changes.missing_targets(core, PATCHES)))
    print("\n".join(missing) or f"Every target of the {len(PATCHES)} patches exists wherever it is in range.")
    return 1 if missing or (args.check and stale) else 0


if __name__ == "__main__":
    gc.set_threshold(5_000_000)
    raise SystemExit(main())
