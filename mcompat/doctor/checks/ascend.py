"""Huawei Ascend: torch_npu, and MindSpeed, which adapts Megatron to it by replacing functions."""

from __future__ import annotations

from collections.abc import Iterator

from mcompat.doctor import commands
from mcompat.doctor.environment import Environment
from mcompat.doctor.records import Finding
from mcompat.versions.ranges import parse
from mcompat.versions.table import CORE

ADAPTOR = "mindspeed.megatron_adaptor"


def uses_mindspeed(environment: Environment) -> bool:
    return environment.has("mindspeed") and environment.has("torch-npu")


def ascend_stack(environment: Environment) -> Iterator[Finding]:
    npu, mindspeed = environment.has("torch-npu"), environment.has("mindspeed")
    torch = parse(environment.version("torch"))
    same_torch = f"=={torch.major}.{torch.minor}.*" if torch else ""
    if mindspeed and not npu:
        yield Finding(
            "ascend-incomplete",
            "warning",
            "torch-npu",
            f"MindSpeed is installed without torch_npu, so `import {ADAPTOR}` fails.",
            [environment.label("mindspeed")],
            "On Ascend, install the torch_npu that has torch's version.",
            commands.pip("install", "--no-deps", f"torch-npu{same_torch}"),
        )
    elif npu and not mindspeed:
        yield Finding(
            "ascend-incomplete",
            "warning",
            "mindspeed",
            "torch_npu is installed without MindSpeed. Megatron calls CUDA, and mcompat does not port it.",
            [environment.label("torch-npu")],
            "Check out the branch of Ascend's MindSpeed repository that matches the core, and install it from there. "
            "The package of that name on PyPI is another project.",
            commands.pip("install", "-e", "./MindSpeed"),
        )
    elif npu:
        yield Finding(
            "ascend-import-order",
            "note",
            "mindspeed",
            "MindSpeed must be imported after torch and before Megatron. It replaces functions that mcompat patches.",
            [", ".join(map(environment.label, ("torch-npu", "mindspeed", CORE))), "mcompat has not been run on Ascend"],
            "Start every worker with the statements of this command, in this order. The last one restores the patches.",
            commands.python("-c", f"import mcompat.auto; import torch, torch_npu; import {ADAPTOR}; mcompat.apply()"),
        )
