"""Whether core, bridge, transformers, torch and Python fit, judged by the table of tested releases."""

from __future__ import annotations

import platform
from collections.abc import Iterator

from mcompat.doctor import commands
from mcompat.doctor.checks.trees import hidden_parts
from mcompat.doctor.environment import BRIDGES, ENGINES, FRAMEWORKS, Environment
from mcompat.doctor.records import Finding
from mcompat.versions import table
from mcompat.versions.ranges import Fit, fit, parse, untested
from mcompat.versions.table import BRIDGE_ROWS, CORE, CORE_ROWS, ERA_ROW, MBRIDGE, MEGATRON_BRIDGE, BridgeRow

_NEEDS = {CORE: ("torch", "numpy"), **dict.fromkeys(BRIDGES, ("transformers",))}

# Wheels declare Python 3.12 from 0.17, but a checkout on the path declares nothing.
_WANTS_PYTHON_312, _NEEDS_PYTHON_312 = ">=0.17", ">=0.20"

# The bridge's releases, and the cores with which importing it fails even with the patches on.
_CANNOT_IMPORT = (
    (MEGATRON_BRIDGE, ">=0.3,<0.4", "<0.16"),
    (MEGATRON_BRIDGE, ">=0.4,<0.5", "<0.17"),
    (MEGATRON_BRIDGE, ">=0.5,<0.7", "<0.18"),
    (MEGATRON_BRIDGE, ">=0.8,<0.9", "<0.21"),
)

# The patches that let each bridge read transformers 5's configs.
ROPE_THETA = {MEGATRON_BRIDGE: "megatron-bridge-rope-theta", MBRIDGE: "mbridge-rope-theta"}


def series(version: str | None) -> tuple[int, ...] | None:
    parsed = parse(version)
    return parsed.release[:2] if parsed else None


def _python_runs(core: str | None) -> bool:
    return fit(core, _WANTS_PYTHON_312) is not Fit.YES or fit(platform.python_version(), ">=3.12") is Fit.YES


def bridge_rows(environment: Environment, bridge: str) -> list[BridgeRow]:
    """The tested combinations for the installed series of a bridge."""
    own = series(environment.version(bridge))
    return [row for row in BRIDGE_ROWS if row.bridge == bridge and series(row.version) == own]


def suitable_cores(environment: Environment) -> list[str]:
    """The tested cores for this Python and this megatron-bridge, oldest first."""
    paired = [row.core for row in bridge_rows(environment, MEGATRON_BRIDGE)]
    return [core for core in paired or table.CORE_RELEASES if _python_runs(core)] or paired


def install_bridge(environment: Environment, bridge: str) -> str:
    """The release that is tested with this core, if there is one."""
    paired = [row.version for row in BRIDGE_ROWS if row.bridge == bridge and _same_core(environment, row)]
    return commands.install(bridge, f"=={paired[-1]}" if paired else "")


def missing_packages(environment: Environment) -> Iterator[Finding]:
    if not environment.has(CORE) and "core" not in hidden_parts():
        leftovers = [
            f"metadata for {copy.version} is left, without its code" for copy in environment.distributions(CORE)
        ]
        users = [environment.label(name) for name in (*BRIDGES, *FRAMEWORKS) if environment.has(name)]
        newest = suitable_cores(environment)[-1]
        yield Finding(
            "package-missing",
            "error",
            CORE,
            f"{CORE} cannot be imported by this interpreter.",
            ["no megatron/core/__init__.py on sys.path", *leftovers, *(f"{user} uses it" for user in users)],
            "Run the doctor with the job's own interpreter and PYTHONPATH, or install a tested release.",
            commands.reinstall(CORE, newest) if leftovers else commands.install(CORE, f"=={newest}"),
        )
    for name in ("torch", "numpy", "transformers"):
        users = [user for user, needs in _NEEDS.items() if name in needs and environment.has(user)]
        if users and not environment.has(name):
            tested = [row.transformers for user in users for row in bridge_rows(environment, user)]
            yield Finding(
                "package-missing",
                "error",
                name,
                f"{name} is not installed.",
                [f"{environment.label(user)} imports it" for user in users],
                "Install it.",
                commands.install(name, f"=={tested[-1]}" if tested else ""),
            )


def tested_releases(environment: Environment) -> Iterator[Finding]:
    for name in (CORE, MEGATRON_BRIDGE, MBRIDGE):
        found = environment.installed(name)
        if found and (doubt := untested(name, found.version)):
            tested = suitable_cores(environment) if name == CORE else table.tested_releases(name)
            paired = [r.version for r in BRIDGE_ROWS if r.bridge == name and _same_core(environment, r)]
            yield Finding(
                "release-untested",
                "warning",
                name,
                f"{doubt}. Only the patches that a probe confirms will apply.",
                [found.path],
                "Run `mcompat selftest` before you rely on it, or install a tested release.",
                commands.install(name, f"=={(paired or tested)[-1]}"),
            )


def python_version(environment: Environment) -> Iterator[Finding]:
    if environment.has(CORE) and not _python_runs(environment.version(CORE)):
        fatal = environment.has(CORE, _NEEDS_PYTHON_312)
        older = [core for core in table.CORE_RELEASES if _python_runs(core)]
        yield Finding(
            "python-too-old",
            "error" if fatal else "warning",
            CORE,
            f"{environment.label(CORE)} needs Python 3.12, and this is {platform.python_version()}.",
            ["importing it fails" if fatal else "parts of it use features of 3.12; it is tested only there"],
            "Use Python 3.12, or the last core for this Python.",
            commands.install(CORE, f"=={older[-1]}"),
        )


def torch_version(environment: Environment) -> Iterator[Finding]:
    torch, core = series(environment.version("torch")), series(environment.version(CORE))
    if torch is None or core is None:
        return
    stacks = [row.stack for row in (ERA_ROW, *CORE_ROWS) if series(row.core) == core]
    evidence = [f"tested: Python {stack.python}, torch {stack.torch}, numpy {stack.numpy}" for stack in stacks]
    numpy = series(environment.version("numpy")) or ()
    here = (series(platform.python_version()), torch, numpy[:1])
    if not environment.has("torch", f">={ERA_ROW.stack.torch}"):
        pinned = [environment.label(name) for name in (*ENGINES, "torch-npu") if environment.has(name)]
        yield Finding(
            "torch-too-old",
            "warning",
            "torch",
            f"{environment.label('torch')} is older than the oldest tested release, {ERA_ROW.stack.torch}.",
            evidence,
            "Upgrade torch" + (f", together with {' and '.join(pinned)}." if pinned else "."),
            commands.install("torch", f">={ERA_ROW.stack.torch}"),
        )
    elif stacks and here not in [(series(each.python), series(each.torch), (int(each.numpy),)) for each in stacks]:
        yield Finding(
            "stack-untested",
            "note",
            CORE,
            f"{environment.label(CORE)} is not tested with this combination of Python, torch and numpy.",
            [
                f"here: Python {platform.python_version()}, {environment.label('torch')}, {environment.label('numpy')}",
                *evidence,
            ],
            "The selftest trains, samples, saves and reloads on it.",
            commands.mcompat("selftest"),
        )


def _same_core(environment: Environment, row: BridgeRow) -> bool:
    return series(row.core) == series(environment.version(CORE))


def bridge_pairs(environment: Environment) -> Iterator[Finding]:
    """The bounds that bridges declare on the core are absent or wrong, so they are not consulted."""
    for bridge in (MEGATRON_BRIDGE, MBRIDGE):
        rows = bridge_rows(environment, bridge)
        if not (environment.has(CORE) and environment.has(bridge)) or any(_same_core(environment, r) for r in rows):
            continue
        broken = any(
            name == bridge and environment.has(bridge, releases) and environment.has(CORE, cores)
            for name, releases, cores in _CANNOT_IMPORT
        )
        if not broken and untested(bridge, environment.version(bridge)):
            continue  # already reported
        for_this_core = [row for row in BRIDGE_ROWS if row.bridge == bridge and _same_core(environment, row)]
        runnable = [row for row in rows if _python_runs(row.core)]
        command = None
        if runnable:
            command = commands.install(CORE, f"=={runnable[-1].core}")
        elif for_this_core:
            command = commands.install(bridge, f"=={for_this_core[-1].version}")
        yield Finding(
            "bridge-incompatible" if broken else "bridge-untested",
            "error" if broken else "warning",
            bridge,
            f"{environment.label(bridge)} {'cannot be imported' if broken else 'is not tested'} "
            f"with {environment.label(CORE)}.",
            [f"tested: {bridge} {row.version} with {CORE} {row.core}" for row in (*rows[-3:], *for_this_core)],
            "Install a tested pair." + ("" if broken else " `mcompat doctor --deep` shows whether this one imports."),
            command,
        )


def bridge_transformers(environment: Environment) -> Iterator[Finding]:
    """transformers 5 changed the model configs that bridges read, so the major version is what matters."""
    here = series(environment.version("transformers"))
    for bridge in (MEGATRON_BRIDGE, MBRIDGE):
        tested = list(dict.fromkeys(row.transformers for row in bridge_rows(environment, bridge)))
        patch = ROPE_THETA[bridge]
        if environment.has("transformers", ">=5") and environment.turned_off(patch):
            yield Finding(
                "transformers-incompatible",
                "error",
                bridge,
                f"{environment.label(bridge)} cannot read rope_theta under {environment.label('transformers')}. "
                "It raises, or silently uses 10000.",
                [f"the patch {patch} is {environment.decisions[patch].status.reason}"],
                "Turn the patch on, or install transformers 4.",
                "unset MCOMPAT_DISABLE",
            )
        elif here and here[0] == 5 and environment.active([patch]):
            continue
        elif here and tested and not any(release.startswith(f"{here[0]}.") for release in tested):
            yield Finding(
                "transformers-untested",
                "warning",
                bridge,
                f"{environment.label(bridge)} is not tested with {environment.label('transformers')}.",
                [f"tested: transformers {', '.join(tested)}"],
                "Install a tested release.",
                commands.install("transformers", f"=={tested[-1]}"),
            )
