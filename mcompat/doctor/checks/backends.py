"""TransformerEngine, apex, flash-attn and triton: what fails without each, and installs that are only half there."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from mcompat.doctor import commands
from mcompat.doctor.checks import transformer_engine
from mcompat.doctor.checks.ascend import uses_mindspeed
from mcompat.doctor.environment import BACKENDS, MCORE_BRIDGE, TRANSFORMER_ENGINE, Environment
from mcompat.doctor.records import Finding
from mcompat.engine.selection import TORCH_BACKEND
from mcompat.patches.manifest import PATCHES
from mcompat.versions.locate import find_spec
from mcompat.versions.table import CORE


class Need(NamedTuple):
    """An option that fails on the core releases `when` unless one of `backends` is there, or `patch` is on."""

    option: str
    backends: tuple[str, ...]
    when: str = ""
    patch: str = ""
    refused_by: str = ""  # without this patch it does not fail, and does nothing


def _rescued(option: str, backends: tuple[str, ...], patch_id: str) -> Need:
    [range_] = (patch.when[CORE] for patch in PATCHES if patch.id == patch_id)
    return Need(option, backends, range_, patch_id)


_TE, _APEX, _FLASH, _TRITON = ((name,) for name in BACKENDS)

NEEDS = (
    Need("the TransformerEngine layer spec", _TE, patch=TORCH_BACKEND),
    Need("fp8", _TE, "<0.12"),
    Need("fp8", _TE, ">=0.12", refused_by="low-precision-needs-te"),
    Need("apply_rope_fusion", _TE + _APEX, "<0.14", TORCH_BACKEND),
    Need("apply_rope_fusion", _TE, ">=0.14", TORCH_BACKEND),
    Need("moe_permute_fusion", _TE, patch=TORCH_BACKEND),
    _rescued("context_parallel_size > 1", _TE, "context-parallel-attention"),
    _rescued("packed_seq_params", _TE, "packed-attention"),
    _rescued("sequence_parallel", _TE + _APEX, "torch-norm-sequence-parallel"),
    _rescued("num_moe_experts", _TE, "moe-router-without-te"),
    _rescued("use_distributed_optimizer", _TE, "distributed-optimizer-without-te"),
    _rescued("gradient_accumulation_fusion", _APEX, "without-apex-fusion"),
    Need("flash_decode", _FLASH),
    Need("Mamba layers", _TRITON),
    _rescued("importing GPTModel", _TRITON, "without-triton"),
)

_APEX_SOURCE = "git+https://github.com/NVIDIA/apex"
_EXTENSIONS = {
    "apex": ("amp_C", "fused_layer_norm_cuda", "fused_weight_gradient_mlp_cuda"),
    "flash-attn": ("flash_attn_2_cuda",),
}


def _install(backend: str, *options: str) -> str:
    if backend == "triton":
        return commands.install(backend)
    if backend == "apex":
        return "APEX_CPP_EXT=1 APEX_CUDA_EXT=1 " + commands.pip(
            "install", "--no-build-isolation", *options, _APEX_SOURCE
        )
    return commands.pip("install", "--no-build-isolation", *options, backend)


def unmet_needs(environment: Environment) -> list[Need]:
    return [need for need in NEEDS if environment.has(CORE, need.when) and not any(map(environment.has, need.backends))]


def _imports_te(environment: Environment) -> bool:
    imports = "import transformer_engine" in environment.source(MCORE_BRIDGE, "patcher.py")
    return imports and not environment.active(["torch-backend"])


def layer_backend(environment: Environment) -> Iterator[Finding]:
    if not environment.has(CORE) or uses_mindspeed(environment):
        return
    has_te, remedy = environment.has(TRANSFORMER_ENGINE), "Set MCOMPAT_BACKEND=torch to have it in plain torch."
    if environment.active([TORCH_BACKEND]):
        summary = "runs on mcompat's torch backend" + (", which hides the installed one." if has_te else ".")
        remedy = "FP8 and the other options that docs/backend.md lists as refused need TransformerEngine and a GPU."
    elif has_te:
        summary = f"runs on {environment.label(TRANSFORMER_ENGINE)}."
    else:
        summary = "has no backend: install it, or set MCOMPAT_BACKEND=torch."
    yield Finding("layer-backend", "note", CORE, f"TransformerEngine's layer spec {summary}", remedy=remedy)


def absent_backends(environment: Environment) -> Iterator[Finding]:
    if not environment.has(CORE) or uses_mindspeed(environment):  # MindSpeed supplies its own
        return
    unmet = unmet_needs(environment)
    for backend in BACKENDS:
        needs = [need for need in unmet if backend in need.backends]
        ignored = [need.option for need in needs if need.refused_by and not environment.active([need.refused_by])]
        failing = [need.option for need in needs if need.option not in ignored and not environment.active([need.patch])]
        rescued = [f"{need.option} ({need.patch})" for need in needs if environment.active([need.patch])]
        groups = {"fails without it": failing, "silently has no effect": ignored, "works through a patch": rescued}
        why = "if you use an option that needs it" if failing or ignored else "only if you want its own kernels"
        if backend == TRANSFORMER_ENGINE and needs and _imports_te(environment):
            failing.insert(0, f"importing {MCORE_BRIDGE}")
        fatal = any(option.startswith("importing") for option in failing)
        remedy, command = "Install it." if fatal else f"Install it {why}.", _install(backend)
        if backend == TRANSFORMER_ENGINE:
            remedy, command = (
                remedy + transformer_engine.first_step(environment),
                transformer_engine.install(environment),
            )
        if needs:
            yield Finding(
                "backend-missing",
                "error" if fatal else "note",
                backend,
                f"{backend} is not installed.",
                [f"{label}: {', '.join(options)}" for label, options in groups.items() if options],
                remedy,
                command,
            )


def compiled_extensions(environment: Environment) -> Iterator[Finding]:
    if environment.has("torch-npu"):  # Ascend's builds have other extensions
        return
    for backend, extensions in _EXTENSIONS.items():
        # flash-attn 4 shares the folder, and has neither this file nor an extension.
        if not environment.has(backend) or (
            backend == "flash-attn" and not environment.source(backend, "flash_attn_interface.py")
        ):
            continue
        if missing := [name for name in extensions if find_spec(name) is None]:
            yield Finding(
                "backend-incomplete",
                "warning",
                backend,
                f"{environment.label(backend)} lacks compiled extensions, so Megatron fails when it first calls them.",
                [f"{name} cannot be found" for name in missing],
                "Build it against this torch and Python, or uninstall it.",
                _install(backend, "--no-deps", "--force-reinstall", "--no-cache-dir"),
            )
