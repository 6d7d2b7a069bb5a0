"""Whether each installed framework's own command can start, and if not, the first thing that stops it."""

from __future__ import annotations

import ast
import glob
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mcompat.doctor import commands
from mcompat.doctor.checks.fit import install_bridge
from mcompat.doctor.checks.trees import root_of
from mcompat.doctor.environment import MCORE_BRIDGE, TRANSFORMER_ENGINE, Environment
from mcompat.doctor.records import Finding, Severity
from mcompat.engine.selection import CPU_DEVICE, TORCH_BACKEND
from mcompat.versions.locate import find_spec, import_name
from mcompat.versions.table import CORE, MBRIDGE, MEGATRON_BRIDGE


class Entry(NamedTuple):
    command: str
    modules: tuple[str, ...]  # what the command imports, at once or on the way to its first step
    patches: tuple[str, ...]  # without one of these it stops, where that one is in range
    core: str = ""
    bridges: tuple[str, ...] = ()  # any of these
    severity: Severity = "warning"
    from_transformers: tuple[tuple[str, str], ...] = ()  # a file there, and a name that the command imports from it


class Wall(NamedTuple):
    what: str
    remedy: str
    command: str | None = None


_LOOP = ("dataset-helpers-built", "training-without-gpu-stack")
ENTRIES = {
    "verl": Entry(
        "torchrun -m verl.trainer.sft_trainer",
        ("verl.trainer.sft_trainer", "verl.workers.engine.megatron"),
        ("config-enums-json",),
        bridges=(MBRIDGE, MEGATRON_BRIDGE),
        from_transformers=(("models/qwen2_vl/modeling_qwen2_vl.py", "Qwen2VLCausalLMOutputWithPast"),),
    ),
    "ms-swift": Entry(
        "megatron sft",
        ("swift.cli._megatron.main", "swift.megatron.pipelines.train.sft", "mcore_bridge.patcher"),
        ("own-layer-constructor",),
        core=">=0.16",
    ),
    "llamafactory": Entry("llamafactory-cli train", ("llamafactory.train.tuner", "mcore_adapter"), ()),
    "mcore-adapter": Entry("McaTrainer", ("mcore_adapter",), ()),
    "slime": Entry(
        "train.py",
        (
            "slime.utils.arguments",
            "slime.ray.rollout",
            "slime.rollout.sglang_rollout",
            "slime.backends.megatron_utils.actor",
        ),
        ("training-run-config", "training-args-legacy-grouped-gemm", "training-args-wandb-run-id"),
    ),
    # Most of its users only convert weights.
    MEGATRON_BRIDGE: Entry("pretrain()", ("megatron.bridge.training.pretrain",), _LOOP[:1], severity="note"),
    "Megatron-LM": Entry("pretrain_gpt.py", ("megatron.training",), _LOOP, severity="note"),
}
# A module with a patch around its import gets a stand-in for these.
_STOOD_IN = (
    *("modelopt", "nvidia_resiliency_ext", "megatron.energon", "sglang", "sglang_router", "wandb", "torchaudio"),
    *("torch_memory_saver", "transformer_engine", "triton"),
)
_ON_PYPI_AS = {"hydra": "hydra-core", "yaml": "pyyaml", "PIL": "pillow", "modelopt": "nvidia-modelopt"}


def _package(module: str) -> str:
    return ".".join(module.split(".")[: 2 if module.startswith("megatron.") else 1])


def _file(module: str) -> Path | None:
    spec = find_spec(_package(module))
    for folder in (spec and spec.submodule_search_locations) or ():
        path = Path(folder, *module.removeprefix(_package(module)).split("."))
        for file in (path / "__init__.py", path.with_suffix(".py")):
            if file.is_file():
                return file
    return None


def _unguarded_imports(module: str, file: Path) -> Iterator[str]:
    try:
        statements = ast.parse(file.read_bytes()).body
    except (SyntaxError, ValueError):  # written for a newer Python, which another check reports
        return
    parents = module.split(".") + [""] * (file.name == "__init__.py")
    for statement in statements:
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            base = parents[: -statement.level] if statement.level else []
            name = ".".join([*base, *filter(None, [statement.module])])
            yield from (name, *(f"{name}.{alias.name}" for alias in statement.names))


def _absent_imports(environment: Environment, modules: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Each package that is not there, with the module that imports it, in the order in which Python meets them."""
    own, seen = set(map(_package, modules)), set()
    served = {
        action.module for decision in environment.decisions.values() for action in decision.actions if action.around
    }

    def visit(name: str, importer: str) -> Iterator[tuple[str, str]]:
        package = _package(name)
        if name in seen or package in sys.stdlib_module_names or (importer in served and package in _STOOD_IN):
            return
        seen.add(name if package in own else package)
        if package not in own or package == name:
            yield from [(package, importer)] if find_spec(package) is None else []
        else:
            yield from visit(name.rpartition(".")[0], importer)
        if package in own and (file := _file(name)):
            for imported in _unguarded_imports(name, file):
                yield from visit(imported if _package(imported) in own else _package(imported), name)

    for module in modules:
        yield from visit(module, "the command")


def _import_wall(package: str, importer: str) -> Wall:
    what, name = f"{importer} imports {package}, which is not installed", package.replace("_", "-").replace(".", "-")
    if package == "megatron.training":
        return Wall(what, "Put a Megatron-LM checkout first on the path, or install megatron-core 0.17 or later.")
    if name in commands.NOT_ON_PYPI:
        return Wall(what, "Install it from its repository: the package of that name on PyPI is another project.")
    return Wall(what, "Install it.", commands.install(_ON_PYPI_AS.get(package, name)))


def _has_accelerator(environment: Environment) -> bool:
    return bool(glob.glob("/dev/nvidia[0-9]*") or glob.glob("/dev/kfd") or glob.glob("/dev/dxg")) or environment.has(
        "torch-npu"
    )


def _walls(environment: Environment, entry: Entry) -> Iterator[Wall]:
    if not environment.has(CORE, entry.core):
        yield Wall(f"it needs {CORE} {entry.core}".strip(), "Install it.", commands.install(CORE, entry.core))
    has_layers = environment.active([TORCH_BACKEND]) or environment.has(TRANSFORMER_ENGINE)
    if not (_has_accelerator(environment) or environment.active([CPU_DEVICE])):
        remedy = "Run it on a machine with a GPU, or on the CPU device."
        yield Wall("this machine has no GPU", remedy, "export MCOMPAT_DEVICE=cpu")
    elif not (has_layers or environment.has("mindspeed")):
        remedy = "Install TransformerEngine, or use the same layers in plain torch."
        yield Wall(
            "it builds TransformerEngine's layers, which is not installed", remedy, "export MCOMPAT_BACKEND=torch"
        )
    uses_mcore_bridge = MCORE_BRIDGE in environment.source("ms-swift", "megatron/init.py").replace("_", "-")
    modules = tuple(m for m in entry.modules if uses_mcore_bridge or _package(m) != import_name(MCORE_BRIDGE))
    yield from (_import_wall(*absent) for absent in _absent_imports(environment, modules))
    for file, name in entry.from_transformers:
        if (source := environment.source("transformers", file)) and name not in source:
            remedy = f"Install an older transformers. {MEGATRON_BRIDGE} 0.8 needs a newer one, so use 0.6 or mbridge."
            yield Wall(
                f"it imports {name}, which this transformers lacks", remedy, commands.install("transformers", "<5.11")
            )
    if entry.bridges and not any(map(environment.has, entry.bridges)):
        yield Wall(
            "no bridge is installed", f"Install {' or '.join(entry.bridges)}.", install_bridge(environment, MBRIDGE)
        )
    for patch in filter(environment.turned_off, entry.patches):
        yield Wall(f"the patch {patch} is off", "Take it out of MCOMPAT_DISABLE.", commands.mcompat("patches", patch))


def _is_there(environment: Environment, name: str, entry: Entry) -> bool:
    """PyPI has an unrelated slime, and older releases of the others lack these commands."""
    if name == "Megatron-LM":
        return (root := root_of("training")) is not None and Path(root, entry.command).exists()
    return environment.has(name) and _file(entry.modules[0]) is not None


def entry_points(environment: Environment) -> Iterator[Finding]:
    for name, entry in ENTRIES.items():
        if not _is_there(environment, name, entry):
            continue
        label = f"{name}'s `{entry.command}`"
        walls = list(dict.fromkeys(_walls(environment, entry)))
        if not walls:
            remedy = "Start it under `mcompat run --`. `mcompat doctor --deep` also tries the imports."
            yield Finding("entry-point", "note", name, f"{label} can start.", remedy=remedy)
            continue
        first, *later = walls
        evidence = [f"after that: {wall.what}" for wall in later[:8]]
        summary = f"{label} cannot start: {first.what}."
        yield Finding("entry-point-blocked", entry.severity, name, summary, evidence, first.remedy, first.command)
