"""Whether the installed TransformerEngine suits this core, torch and CUDA, and which one would."""

from __future__ import annotations

import re
from collections.abc import Iterator

from mcompat.doctor import commands
from mcompat.doctor.environment import TRANSFORMER_ENGINE, Environment
from mcompat.doctor.records import Finding
from mcompat.versions.ranges import Fit, fit
from mcompat.versions.table import CORE, TE_RELEASES

# The oldest release that each core declares. Those before 0.14 and after 0.16 declare no version.
_OLDEST = {">=0.14,<0.15": "2.6", ">=0.15": "2.9"}
_PARTS = ("cu12", "cu13", "rocm", "torch")


def _cuda(environment: Environment) -> tuple[int, int] | None:
    """What torch was built with. TransformerEngine's extension links to the same libraries."""
    found = re.search(r"^cuda\b.*= ['\"](\d+)\.(\d+)", environment.source("torch", "version.py"), re.MULTILINE)
    return (int(found[1]), int(found[2])) if found else None


def _is_older(environment: Environment, library: str, version: str) -> bool:
    return any(fit(copy.version, f"<{version}") is Fit.YES for copy in environment.distributions(library)[:1])


def _torch_fault(environment: Environment) -> str | None:
    cuda = _cuda(environment)
    if cuda is None:
        return "this torch is not built for CUDA"
    if cuda < (12, 1) or _is_older(environment, "nvidia-cudnn-cu12", "9.3"):
        return "this torch brings a CUDA older than 12.1 or a cuDNN older than 9.3"
    return None


def _fitting(environment: Environment) -> str:
    has_new_cublas = environment.distributions("nvidia-cublas") and not _is_older(environment, "nvidia-cublas", "13.2")
    return TE_RELEASES[-1] if has_new_cublas else TE_RELEASES[0]


def install(environment: Environment, version: str | None = None) -> str:
    """The command for that release, or for one that is known to fit, with the library for torch's CUDA."""
    cuda, version = _cuda(environment), version or _fitting(environment)
    library = f",core_cu{cuda[0]}" if cuda and cuda[0] >= 12 and fit(version, ">=2.9") is Fit.YES else ""
    return commands.pip("install", "--no-build-isolation", f"{TRANSFORMER_ENGINE}[pytorch{library}]=={version}")


def first_step(environment: Environment) -> str:
    """What must come before that command, if anything."""
    fault = _torch_fault(environment)
    return f" First get a torch for CUDA 12.6 or later: {fault}." if fault else ""


def _installed_parts(environment: Environment) -> dict[str, str]:
    found = {part: environment.distributions(f"{TRANSFORMER_ENGINE}-{part}") for part in _PARTS}
    return {part: copies[0].version for part, copies in found.items() if copies}


def parts(environment: Environment) -> Iterator[Finding]:
    """PyPI has it in three parts. Unless they match, importing it raises an error that Megatron does not catch."""
    package, own = environment.package(TRANSFORMER_ENGINE), environment.own_metadata(TRANSFORMER_ENGINE)
    if package is None or own is None or "root-is-purelib: true" not in (own.read_text("WHEEL") or "").lower():
        return
    found = _installed_parts(environment)
    complete = "torch" in found and len(found) > 1 and {*found.values()} == {own.version}
    if complete or package.kind != "wheel" or environment.has("torch-npu"):  # those parts do not exist for Ascend
        return
    yield Finding(
        "backend-incomplete",
        "error",
        TRANSFORMER_ENGINE,
        f"{environment.label(TRANSFORMER_ENGINE)} needs its CUDA library and its torch extension, in the same version.",
        [f"{TRANSFORMER_ENGINE}-{part} {version} is installed" for part, version in found.items()]
        or ["only the empty front package is installed"],
        "Install all three parts, or uninstall it: half an install can stop Megatron from importing.",
        install(environment, own.version),
    )


def _misfits(environment: Environment) -> Iterator[str]:
    cuda, libraries = _cuda(environment), [part for part in _installed_parts(environment) if part.startswith("cu")]
    if cuda and libraries and f"cu{cuda[0]}" not in libraries:
        yield f"its library is for CUDA {libraries[0][2:]}, and torch is built for CUDA {cuda[0]}"
    old_cublas = "cu13" in libraries and _is_older(environment, "nvidia-cublas", "13.2")
    if old_cublas and environment.has(TRANSFORMER_ENGINE, ">=2.14"):
        yield "from 2.14 its CUDA 13 wheel calls cuBLAS 13.2, and torch brings an older one"
    for cores, oldest in _OLDEST.items():
        if environment.has(CORE, cores) and environment.has(TRANSFORMER_ENGINE, f"<{oldest}"):
            yield f"{environment.label(CORE)} is made for {oldest} or later"


def version(environment: Environment) -> Iterator[Finding]:
    if not environment.has(TRANSFORMER_ENGINE) or not environment.has(CORE) or environment.has("torch-npu"):
        return
    label, misfits = environment.label(TRANSFORMER_ENGINE), list(_misfits(environment))
    oldest, newest = (release.rpartition(".")[0] for release in (TE_RELEASES[0], TE_RELEASES[-1]))
    remedy, command = f"Install {_fitting(environment)}.{first_step(environment)}", install(environment)
    if misfits:
        summary = f"{label} does not fit this environment."
        yield Finding("backend-version", "warning", TRANSFORMER_ENGINE, summary, misfits, remedy, command)
    elif not environment.has(TRANSFORMER_ENGINE, f">={oldest},<={newest}.99"):
        evidence = [f"{' and '.join(TE_RELEASES)} have been run with every tested core"]
        summary, remedy = f"{label} has not been run with mcompat.", "Check it with the selftest."
        check = commands.mcompat("selftest", "--device", "cuda")
        yield Finding("backend-version", "note", TRANSFORMER_ENGINE, summary, evidence, remedy, check)
