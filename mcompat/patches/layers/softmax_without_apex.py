"""With `masked_softmax_fusion`, the default of most command lines, Megatron's own attention imports an apex kernel.

It does so in the forward pass and for some shapes only, so a run can stop after many steps. Where that kernel cannot
be imported, every shape takes the torch path that the other shapes take. It can go when Megatron checks.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, all_of, mentions, wrap
from mcompat.patches.device._asks_for_cuda import on_cpu_device
from mcompat.versions.locate import find_spec


def unavailable(original: Function) -> Function:
    def is_kernel_available(*args: Any, **kwargs: Any) -> bool:
        return False

    return is_kernel_available


def lacks_kernel(function: Function) -> bool:
    return on_cpu_device(function) or find_spec("scaled_masked_softmax_cuda") is None


PATCH = Patch(
    id="without-apex-softmax",
    symptom="ModuleNotFoundError: No module named 'scaled_masked_softmax_cuda'",
    when={"megatron-core": ">=0.11"},
    actions=[
        wrap(
            "megatron.core.fusions.fused_softmax:FusedScaleMaskSoftmax.is_kernel_available",
            unavailable,
            needed=all_of(lacks_kernel, mentions("get_batch_per_block")),
        )
    ],
)
