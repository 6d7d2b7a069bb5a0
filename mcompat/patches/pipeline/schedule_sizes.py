"""`get_forward_backward_func` takes `pp_size` and `vp_size` from 0.16; earlier releases read the global sizes.

Given sizes choose the schedule, as on 0.16.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, lacks_parameter, wrap
from mcompat.patches._declare import by_position

_TARGET = "megatron.core.pipeline_parallel.schedules:get_forward_backward_func"


def accept_sizes(original: Function) -> Function:
    from mcompat.patches.pipeline.impl.position import with_sizes

    def get_forward_backward_func(pp_size: int | None = None, vp_size: int | None = None) -> Any:
        if pp_size is None and vp_size is None:
            return original()
        with with_sizes(pp_size, vp_size):
            return original()

    return get_forward_backward_func


PATCH = Patch(
    id="schedule-sizes",
    symptom="TypeError: get_forward_backward_func() got an unexpected keyword argument 'pp_size'",
    when={"megatron-core": ">=0.11,<0.16"},
    actions=[wrap(_TARGET, accept_sizes, needed=lacks_parameter("pp_size"))],
    covers=[
        f"{_TARGET}(pp_size)",
        f"{_TARGET}(vp_size)",
        by_position(_TARGET, 0, "pp_size", "vp_size"),
    ],
)
