"""The RL frameworks that drive Megatron: which bridge each will use, and what each needs beyond its metadata."""

from __future__ import annotations

import re
from collections.abc import Iterator

from mcompat.doctor import commands
from mcompat.doctor.checks.fit import install_bridge
from mcompat.doctor.checks.trees import root_of
from mcompat.doctor.environment import MCORE_BRIDGE, Environment
from mcompat.doctor.records import Finding
from mcompat.versions.ranges import parse
from mcompat.versions.table import CORE, MBRIDGE, MEGATRON_BRIDGE


def _present(environment: Environment, name: str, converter: str | None = None) -> Finding:
    found, core = environment.installed(name), parse(environment.version(CORE))
    return Finding(
        "framework",
        "note",
        name,
        f"{environment.label(name)} {f'converts weights with {converter}' if converter else 'is installed'}.",
        remedy="`mcompat scan` shows which of its Megatron calls break on this core, and which of those are patched.",
        command=commands.mcompat("scan", found.path, "--to", f"{core.major}.{core.minor}") if found and core else None,
    )


def _with_bridge(environment: Environment, name: str, default: str, options: dict[str, str]) -> Iterator[Finding]:
    """`options` maps each bridge that the framework knows to the setting that chooses it."""
    others = [f"{option} chooses {bridge}" for bridge, option in options.items() if bridge != default]
    if environment.has(default):
        yield _present(environment, name, "; ".join([f"{environment.label(default)} by default", *others]))
        return
    usable = [
        f"{option} for {environment.label(bridge)}" for bridge, option in options.items() if environment.has(bridge)
    ]
    yield Finding(
        "framework-bridge-missing",
        "warning",
        name,
        f"{environment.label(name)} uses {default} by default, which is not installed.",
        [f"{bridge}: {'installed' if environment.has(bridge) else 'not installed'}" for bridge in options],
        f"Pass {usable[0]}, or install {default}." if usable else f"Install {default}.",
        install_bridge(environment, default),
    )


def _needs_training(environment: Environment, name: str) -> Iterator[Finding]:
    if environment.has(CORE) and root_of("training") is None:
        yield Finding(
            "training-missing",
            "error",
            name,
            f"{environment.label(name)} imports megatron.training, which {environment.label(CORE)} does not include.",
            ["megatron.training is in Megatron-LM checkouts, and in wheels from 0.17"],
            "Put a Megatron-LM checkout of the same release first on the path.",
            'export PYTHONPATH="$PWD/Megatron-LM${PYTHONPATH:+:$PYTHONPATH}"',
        )


def verl(environment: Environment) -> Iterator[Finding]:
    if not environment.has("verl"):
        return
    defaults = environment.source("verl", "trainer/config/_generated_ppo_megatron_trainer.yaml")
    uses_bridge, vanilla = (re.search(rf"\b{key}: (\w+)", defaults) for key in ("use_mbridge", "vanilla_mbridge"))
    if uses_bridge is None or uses_bridge[1] != "true":
        yield _present(
            environment, "verl", "its own code" + ("; use_mbridge=True chooses a bridge" if uses_bridge else "")
        )
    elif vanilla is None:
        yield from _with_bridge(environment, "verl", MBRIDGE, {MBRIDGE: "use_mbridge=True"})
    else:
        options = {MBRIDGE: "vanilla_mbridge=True", MEGATRON_BRIDGE: "vanilla_mbridge=False"}
        yield from _with_bridge(environment, "verl", MBRIDGE if vanilla[1] == "true" else MEGATRON_BRIDGE, options)


def ms_swift(environment: Environment) -> Iterator[Finding]:
    if not environment.has("ms-swift"):
        return
    arguments = environment.source("ms-swift", "megatron/arguments/megatron_args.py")
    if chosen := re.search(r"bridge_backend:.*= ['\"]([\w-]+)['\"]", arguments):
        options = {bridge: f"--bridge_backend {bridge}" for bridge in (MCORE_BRIDGE, MEGATRON_BRIDGE)}
        yield from _with_bridge(environment, "ms-swift", chosen[1], options)
    elif MCORE_BRIDGE in arguments + environment.source("ms-swift", "megatron/init.py"):
        yield from _with_bridge(environment, "ms-swift", MCORE_BRIDGE, {MCORE_BRIDGE: ""})
    else:
        yield _present(environment, "ms-swift", "its own code")


def slime(environment: Environment) -> Iterator[Finding]:
    start = environment.source("slime", "backends/megatron_utils/initialize.py")
    if not start:  # absent, or the unrelated package of that name
        return
    yield _present(environment, "slime")
    yield from _needs_training(environment, "slime")
    asserts_numpy_1 = re.search(r"assert np\.__version__\.startswith\(.1", start)
    if asserts_numpy_1 and environment.has("numpy", ">=2") and not environment.active(["slime-numpy-2"]):
        yield Finding(
            "requirement-unmet",
            "error",
            "slime: numpy",
            f"{environment.label('slime')} asserts numpy 1, and {environment.version('numpy')} is installed.",
            ["slime/backends/megatron_utils/initialize.py"],
            "Install numpy 1, or take slime-numpy-2 out of MCOMPAT_DISABLE.",
            commands.install("numpy", "<2"),
        )


def mcore_adapter(environment: Environment) -> Iterator[Finding]:
    if environment.has("mcore-adapter"):
        yield _present(environment, "mcore-adapter", "its own code")
