"""On 0.12, tensor parallelism multiplies the gradient through multi-token prediction by the number of ranks.

The loss is right and there is no error. The layer gathers its projection with an operation that sums the ranks'
gradients, which are already whole. The patch gathers as 0.13 does.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, wrap


def gather_without_summing(original: Function) -> Function:
    def gather(input_: Any) -> Any:
        from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region

        gathered = gather_from_tensor_model_parallel_region(input_)
        if gathered.requires_grad and gathered.shape != input_.shape:
            corrected(PATCH.id, "the gradient through multi-token prediction would be summed once for each rank")
        return gathered

    return gather


PATCH = Patch(
    id="mtp-tensor-parallel-gradient",
    symptom="With multi-token prediction, the gradient norm changes with the tensor-parallel size",
    when={"megatron-core": ">=0.12,<0.13"},
    kind="correction",
    actions=[
        wrap(
            "megatron.core.transformer.multi_token_prediction:all_gather_last_dim_from_tensor_parallel_region",
            gather_without_summing,
            confirm=mentions("_AllGatherFromTensorParallelRegion"),
        )
    ],
)
