"""To 0.18, the tensor-parallel all-reduce sums a copy of a non-contiguous tensor and returns the original.

A value, or the gradient of `copy_to_tensor_model_parallel_region`, then stays one rank's share. The sum is returned,
as on 0.19. It can go when 0.19 is the oldest release.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, wrap

ID = "reduce-non-contiguous"


def keep_the_sum(original: Function) -> Function:
    def _reduce(input_: Any, *args: Any, **kwargs: Any) -> Any:
        if input_.is_contiguous():
            return original(input_, *args, **kwargs)
        from megatron.core.parallel_state import get_tensor_model_parallel_group

        group = (args[0] if args else kwargs.get("group")) or get_tensor_model_parallel_group()
        if group.size() > 1:
            corrected(ID, "the tensor-parallel sum of a non-contiguous tensor would be dropped")
            input_ = input_.contiguous()
        return original(input_, *args, **kwargs)

    return _reduce


PATCH = Patch(
    id=ID,
    symptom="Under tensor parallelism a value or gradient is one rank's share, with no error",
    when={"megatron-core": ">=0.11,<0.19"},
    kind="correction",
    actions=[wrap("megatron.core.tensor_parallel.mappings:_reduce", keep_the_sum, needed=mentions("contiguous"))],
)
