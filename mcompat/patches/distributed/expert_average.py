"""On 0.11, `average_in_collective` raises when the experts have a tensor-parallel size of their own.

It scales their gradients by the expert-parallel size, and then finds that the result is no average. They get the
factor that 0.12 uses, the ratio of the two data-parallel sizes. The patch can go with support for 0.11.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, mentions, wrap
from mcompat.patches import _shadow

DIVISOR = "get_expert_model_parallel_world_size"


def scale_by_replicas(original: Function) -> Function:
    def __init__(*args: Any, **kwargs: Any) -> None:
        from megatron.core import parallel_state as state

        def ratio() -> Any:
            replicas = state.get_data_parallel_world_size(with_context_parallel=True)
            return replicas / state.get_expert_data_parallel_group().size()

        with _shadow.attribute(state, DIVISOR, ratio):
            original(*args, **kwargs)

    return __init__


PATCH = Patch(
    id="expert-gradient-average",
    symptom="AssertionError, in allocate_buffers_for_parameters",
    when={"megatron-core": ">=0.11,<0.12"},
    actions=[
        wrap(
            "megatron.core.distributed.distributed_data_parallel:DistributedDataParallel.__init__",
            scale_by_replicas,
            needed=mentions(DIVISOR),
        )
    ],
)
