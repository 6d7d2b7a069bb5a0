"""From 0.18, `import megatron.core` fails without triton, for the sake of the two kernels of MoE paged stashing.

On 0.21, building any layer also imports the convolution kernels of the state-space models.

Where triton is not installed, those modules are given a placeholder that can define kernels and refuses to launch them.
`import triton` still fails everywhere else, so torch and the rest of Megatron keep to their fallbacks.

It can go when Megatron guards the import.
"""

from __future__ import annotations

import builtins
import functools
import importlib.util
import sys
from types import SimpleNamespace
from typing import Any, NoReturn

from mcompat.engine import Action, Function, Patch, around_import, imports, refuse
from mcompat.patches._imports import own_imports


class Kernel:
    def __init__(self, function: Function) -> None:
        self.name = function.__name__

    def __getitem__(self, grid: Any) -> NoReturn:
        refuse(f"The kernel {self.name}", why="it needs triton, which is not installed")


def _config(kwargs: dict[str, int], num_warps: int = 4, num_stages: int = 3) -> SimpleNamespace:
    return SimpleNamespace(kwargs=kwargs, num_warps=num_warps, num_stages=num_stages)


_PLACEHOLDER = SimpleNamespace(
    jit=Kernel,
    autotune=lambda *args, **kwargs: lambda kernel: kernel,
    Config=_config,
    language=SimpleNamespace(constexpr=object),
)


def _import(name: str, *args: Any, **kwargs: Any) -> Any:
    return _PLACEHOLDER if name.partition(".")[0] == "triton" else builtins.__import__(name, *args, **kwargs)


def triton_is_absent(_: object) -> bool:
    return sys.modules.get("triton") is None and importlib.util.find_spec("triton") is None


def _action(module: str, range_: str) -> Action:
    context = functools.partial(own_imports, module, _import, lasting=True)
    return around_import(
        module, context, needed=triton_is_absent, confirm=imports("triton"), when={"megatron-core": range_}
    )


PATCH = Patch(
    id="without-triton",
    symptom="ModuleNotFoundError: No module named 'triton'",
    when={"megatron-core": ">=0.18"},
    actions=[
        _action("megatron.core.transformer.moe.paged_stash", "<0.19"),
        _action("megatron.core.transformer.moe.ops.paged_stash", ">=0.19"),
        _action("megatron.core.ssm.ops.common.causal_conv1d_varlen", ">=0.21"),
    ],
)
