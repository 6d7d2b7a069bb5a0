"""TransformerEngine, apex, flash-attn and triton: what fails without each, and installs that are only half there."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from mcompat.doctor import commands
from mcompat.doctor.checks.ascend import uses_mindspeed
from mcompat.doctor.environment import BACKENDS, MCORE_BRIDGE, TRANSFORMER_ENGINE, Environment
from mcompat.doctor.records import Finding
from mcompat.versions.locate import find_spec
from mcompat.versions.table import CORE


class Need(NamedTuple):
    """An option that fails on the core releases `when` unless one of `backends` is there, or `patch` is on."""

    option: str
    backends: tuple[str, ...]
    when: str = ""
    patch: str = ""
    ignored: bool = False  # instead of failing, it does nothing


_TE, _APEX, _FLASH, _TRITON = ((name,) for name in BACKENDS)

NEEDS = (
    Need("the TransformerEngine layer spec", _TE),
    Need("fp8", _TE, "<0.12"),
    Need("fp8", _TE, ">=0.12", ignored=True),
    Need("apply_rope_fusion", _TE + _APEX, "<0.14"),
    Need("apply_rope_fusion", _TE, ">=0.14"),
    Need("moe_permute_fusion", _TE),
    Need("context_parallel_size > 1", _TE, patch="context-parallel-attention"),
    Need("packed_seq_params", _TE, patch="packed-attention"),
    Need("sequence_parallel", _TE + _APEX, patch="torch-norm-sequence-parallel"),
    Need("num_moe_experts", _TE, ">=0.13,<0.17", "moe-router-without-te"),
    Need("use_distributed_optimizer", _TE, ">=0.12,<0.13", "distributed-optimizer-without-te"),
    Need("gradient_accumulation_fusion", _APEX, patch="without-apex-fusion"),
    Need("flash_decode", _FLASH),
    Need("Mamba layers", _TRITON),
    Need("importing GPTModel", _TRITON, ">=0.18", "without-triton"),
)

_APEX_SOURCE = "git+https://github.com/NVIDIA/apex"
_EXTENSIONS = {
    "apex": ("amp_C", "fused_layer_norm_cuda", "fused_weight_gradient_mlp_cuda"),
    "flash-attn": ("flash_attn_2_cuda",),
}


def _install(backend: str, *options: str, version: str | None = None) -> str:
    if backend == "triton":
        return commands.install(backend)
    if backend == "apex":
        return "APEX_CPP_EXT=1 APEX_CUDA_EXT=1 " + commands.pip(
            "install", "--no-build-isolation", *options, _APEX_SOURCE
        )
    name = backend + ("[pytorch]" if backend == TRANSFORMER_ENGINE else "") + (f"=={version}" if version else "")
    return commands.pip("install", "--no-build-isolation", *options, name)


def unmet_needs(environment: Environment) -> list[Need]:
    return [need for need in NEEDS if environment.has(CORE, need.when) and not any(map(environment.has, need.backends))]


def _imports_te(environment: Environment) -> bool:
    return "import transformer_engine" in environment.source(MCORE_BRIDGE, "patcher.py")


def absent_backends(environment: Environment) -> Iterator[Finding]:
    if not environment.has(CORE) or uses_mindspeed(environment):  # MindSpeed supplies its own
        return
    unmet = unmet_needs(environment)
    for backend in BACKENDS:
        needs = [need for need in unmet if backend in need.backends]
        failing = [need.option for need in needs if not need.ignored and not environment.active([need.patch])]
        rescued = [f"{need.option} ({need.patch})" for need in needs if environment.active([need.patch])]
        ignored = [need.option for need in needs if need.ignored]
        groups = {"fails without it": failing, "silently has no effect": ignored, "works through a patch": rescued}
        why = "if you use an option that needs it" if failing or ignored else "only if you want its own kernels"
        if backend == TRANSFORMER_ENGINE and needs and _imports_te(environment):
            failing.insert(0, f"importing {MCORE_BRIDGE}")
        fatal = any(option.startswith("importing") for option in failing)
        if needs:
            yield Finding(
                "backend-missing",
                "error" if fatal else "note",
                backend,
                f"{backend} is not installed.",
                [f"{label}: {', '.join(options)}" for label, options in groups.items() if options],
                "Install it." if fatal else f"Install it {why}.",
                _install(backend),
            )


def transformer_engine_parts(environment: Environment) -> Iterator[Finding]:
    """PyPI has it in three parts. Unless they match, importing it raises an error that Megatron does not catch."""
    package, own = environment.package(TRANSFORMER_ENGINE), environment.own_metadata(TRANSFORMER_ENGINE)
    if package is None or own is None or "root-is-purelib: true" not in (own.read_text("WHEEL") or "").lower():
        return
    if environment.has("torch-npu"):  # those parts do not exist for Ascend
        return
    names = (f"{TRANSFORMER_ENGINE}-{part}" for part in ("cu12", "cu13", "rocm", "torch"))
    parts = {name: copies[0].version for name in names if (copies := environment.distributions(name))}
    has_library = any(not name.endswith("-torch") for name in parts)
    if package.kind != "wheel" or (
        has_library and f"{TRANSFORMER_ENGINE}-torch" in parts and {*parts.values()} == {own.version}
    ):
        return
    yield Finding(
        "backend-incomplete",
        "error",
        TRANSFORMER_ENGINE,
        f"{environment.label(TRANSFORMER_ENGINE)} needs its CUDA library and its torch extension, in the same version.",
        [f"{name} {version} is installed" for name, version in parts.items()]
        or ["only the empty front package is installed"],
        "Install all three parts, or uninstall it: half an install can stop Megatron from importing.",
        _install(TRANSFORMER_ENGINE, version=own.version),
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
