"""`megatron` is a namespace package: its parts can come from different folders, or be hidden by one file."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from mcompat.doctor import commands
from mcompat.doctor.environment import Environment
from mcompat.doctor.origins import import_root
from mcompat.doctor.records import Finding
from mcompat.versions.locate import find_spec, source_version
from mcompat.versions.table import CORE, MEGATRON_BRIDGE

_PARTS = ("core", "training", "bridge")


def _holds(root: str | Path, part: str) -> bool:
    return os.path.isfile(os.path.join(root, "megatron", part, "__init__.py"))


def root_of(part: str) -> Path | None:
    """The folder from which `megatron.<part>` would be imported."""
    spec = find_spec(f"megatron.{part}")
    return Path(spec.origin).parents[2].resolve() if spec and spec.origin else None


def _with_version(root: Path, part: str) -> str:
    """A tree is known by the version of the core in it."""
    version = source_version(str(root / "megatron" / "core"))
    return f"{root / 'megatron' / part}" + (f" (core {version})" if version else "")


def _first_on_path(root: Path) -> str:
    return f"export PYTHONPATH={shlex.quote(str(root))}${{PYTHONPATH:+:$PYTHONPATH}}"


def _python_path() -> list[Path]:
    return [Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]


def _without(root: Path) -> str:
    return f"export PYTHONPATH={shlex.quote(os.pathsep.join(str(each) for each in _python_path() if each != root))}"


def hidden_parts() -> dict[str, Path]:
    """The parts that are on sys.path and still cannot be imported."""
    spec = find_spec("megatron")
    if spec is None or not spec.origin:
        return {}
    roots = [Path(entry).resolve() for entry in reversed(sys.path)]
    return {part: root for part in _PARTS if not root_of(part) for root in roots if _holds(root, part)}


def megatron_namespace(environment: Environment) -> Iterator[Finding]:
    spec = find_spec("megatron")
    if spec is None or not spec.origin or not (hidden := hidden_parts()):
        return
    stray = Path(spec.origin)
    aside = stray.with_name(stray.name + ".off")
    yield Finding(
        "namespace-hidden",
        "error",
        "megatron",
        f"{stray} hides {', '.join(f'megatron.{part}' for part in hidden)}.",
        [
            f"megatron.{part} is at {root / 'megatron' / part}, where no import will look"
            for part, root in hidden.items()
        ],
        "megatron must stay a namespace package. Move the file aside, or uninstall the package that brought it.",
        shlex.join(["mv", str(stray), str(aside)]),
    )


def megatron_trees(environment: Environment) -> Iterator[Finding]:
    core, training, bridge = map(root_of, _PARTS)
    if core and training and core != training:
        # slime and ms-swift pair a wheel that has no megatron.training with a checkout of the same release.
        versions = {source_version(str(root / "megatron" / "core")) for root in (core, training)}
        complete = next((root for root in (training, core) if _holds(root, "core") and _holds(root, "training")), None)
        yield Finding(
            "mixed-trees",
            "warning" if len(versions - {None}) == 1 else "error",
            "megatron.training",
            "megatron.core and megatron.training come from different trees. They are released together.",
            [
                f"megatron.{part}: {_with_version(root, part)}"
                for part, root in (("core", core), ("training", training))
            ],
            "Put one tree that holds both first on the path.",
            _first_on_path(complete) if complete else None,
        )
    # The bridge has a repository of its own, so another folder is normal. Missing the core that came with it is not.
    companions = (bridge, bridge.parent / "3rdparty" / "Megatron-LM") if bridge else ()
    companion = next((root.resolve() for root in companions if _holds(root, "core")), None)
    if core and bridge and companion and companion != core:
        yield Finding(
            "mixed-trees",
            "warning",
            "megatron.bridge",
            f"{environment.label(MEGATRON_BRIDGE)} will not use the core that was installed with it.",
            [
                f"megatron.bridge: {bridge / 'megatron' / 'bridge'}",
                f"megatron.core: {_with_version(core, 'core')}",
                f"passed over: {_with_version(companion, 'core')}",
            ],
            "If that is not intended, let the bridge's own core come first on the path.",
            _without(core) if companion == bridge and core in _python_path() else _first_on_path(companion),
        )


def later_path_changes(environment: Environment) -> Iterator[Finding]:
    """Cores that a job puts first on sys.path after the doctor has looked."""
    core = environment.installed(CORE)
    current = import_root(CORE, core.path).resolve() if core else None
    candidates = {"A script in the current folder": os.curdir}
    if "MEGATRON_LM_PATH" in environment.source("ms-swift", "megatron/init.py"):
        candidates["ms-swift, which reads MEGATRON_LM_PATH,"] = os.environ.get("MEGATRON_LM_PATH", "")
    for who, folder in candidates.items():
        if folder and _holds(folder, "core") and (root := Path(folder).resolve()) != current:
            yield Finding(
                "other-core-first",
                "warning",
                str(root),
                f"{who} will import a megatron.core that this report is not about.",
                [_with_version(root, "core")],
                "Check that one too.",
                f"PYTHONPATH={shlex.quote(str(root))}${{PYTHONPATH:+:$PYTHONPATH}} {commands.mcompat('doctor')}",
            )
