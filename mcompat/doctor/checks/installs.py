"""Whether the metadata, which pip and most version checks believe, describes the code that will run."""

from __future__ import annotations

from collections.abc import Iterator

from mcompat.doctor import commands, origins
from mcompat.doctor.environment import BRIDGES, PACKAGES, Environment
from mcompat.doctor.records import Finding
from mcompat.versions.ranges import parse
from mcompat.versions.table import CORE

_FILES_SHOWN = 5


def _same_release(one: str | None, other: str | None) -> bool:
    first, second = parse(one), parse(other)
    return first is not None and second is not None and first.base_version == second.base_version


def package_metadata(environment: Environment) -> Iterator[Finding]:
    for name in PACKAGES:
        package, copies = environment.package(name), environment.distributions(name)
        if package is None or not copies:
            continue
        own = [copy for copy in copies if origins.describes(copy, package)]
        # Version checks read the first copy. Those that a virtual environment shadows on purpose do no harm.
        wrong = [copy for copy in (copies[0], *own) if not _same_release(copy.version, package.version)]
        if not wrong:
            continue
        evidence = [f"code: {package.path}", *(f"metadata {copy.version}: {origins.home(copy)}" for copy in copies)]
        if wrong[0] not in own:
            remedy = f"Uninstall the unused copy, or take {origins.import_root(name, package.path)} off the path."
            command = commands.pip("uninstall", name)
        elif package.kind == "wheel":
            remedy = "Uninstall until no metadata is left, then install the release that you want."
            again = [] if name in commands.NOT_ON_PYPI else [commands.reinstall(name, package.version)]
            command = "; ".join([commands.pip("uninstall", name)] * len(own) + again)
        else:
            remedy = "The tree has changed since it was installed. Install it again."
            command = commands.pip("install", "--no-deps", "-e", str(origins.home(wrong[0])))
        yield Finding(
            "metadata-mismatch",
            "warning",
            name,
            f"{environment.label(name)} will be imported, but pip and version checks may see {wrong[0].version}.",
            evidence,
            remedy,
            command,
        )


def installed_files(environment: Environment) -> Iterator[Finding]:
    for name in (CORE, *BRIDGES):
        package, own = environment.package(name), environment.own_metadata(name)
        if package is None or own is None or package.kind != "wheel":
            continue
        if changed := origins.changed_files(package, own, by_content=environment.thorough):
            more = len(changed) - _FILES_SHOWN
            yield Finding(
                "files-changed",
                "warning",
                name,
                f"The files of {name} are not those that its wheel, {own.version}, installed.",
                [*changed[:_FILES_SHOWN], *([f"and {more} more"] if more > 0 else [])],
                "mcompat is tested on published code. Unless the edits are meant, reinstall, which discards them.",
                commands.reinstall(name, own.version),
            )
