"""`fully_reshardable` gathers each bucket of optimizer state whole on the GPU, so a job that fits can die while saving.

Without `overlap_grad_reduce` one bucket holds the whole model, and the gather takes up to 12 bytes for each parameter.
The patch has Megatron gather in host memory, and passes the data through the GPU in slices of at most a quarter of a
byte for each parameter, or 128 MB. The saved values are the same. It can go when Megatron gathers in slices.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, has_parameter, mentions, signature_of, wrap
from mcompat.patches._shadow import attribute

_LARGEST_SLICE = 2**24  # elements, of all ranks together


def _in_slices(all_gather: Function, ours: Any, elements: int) -> Function:
    import torch

    size = ours.size()
    length = max(min(elements // 32, _LARGEST_SLICE) // size, 1)

    def gather(received: Any, sent: Any, group: Any = None, *args: Any, **kwargs: Any) -> Any:
        if group is not ours:
            return all_gather(received, sent, group, *args, **kwargs)
        if size == 1:
            return received[0].copy_(sent)
        for part, *places in zip(*(tensor.split(length) for tensor in (sent, *received)), strict=True):
            together = torch.empty(size * len(part), dtype=part.dtype, device=torch.cuda.current_device())
            torch.distributed.all_gather_into_tensor(together, part.cuda(), group)
            for place, values in zip(places, together.cpu().view(size, -1), strict=True):
                place.copy_(values)
            del together  # before the next is made
        return None

    return gather


def gather_on_the_host(original: Function) -> Function:
    signature = signature_of(original)

    def get_parameter_state_dp_zero(self: Any, *args: Any, **kwargs: Any) -> Any:
        import torch

        call = signature.bind(self, *args, **kwargs)
        call.apply_defaults()
        if call.arguments["use_gloo_comm"] or call.arguments["empty_data"] or not call.arguments["return_on_all_ranks"]:
            return original(self, *args, **kwargs)
        call.arguments["use_gloo_comm"], group = True, self.data_parallel_group
        gather = _in_slices(torch.distributed.all_gather, group, sum(buffer.numel for buffer in self.buffers))
        with attribute(self, "data_parallel_group_gloo", group), attribute(torch.distributed, "all_gather", gather):
            return original(*call.args, **call.kwargs)

    return get_parameter_state_dp_zero


PATCH = Patch(
    id="checkpoint-gather-memory",
    symptom="torch.OutOfMemoryError in get_parameter_state_dp_zero",
    when={"megatron-core": ">=0.15"},
    actions=[
        wrap(
            "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer.get_parameter_state_dp_zero",
            gather_on_the_host,
            needed=has_parameter("return_on_all_ranks"),
            confirm=mentions("all_gather"),
        )
    ],
)
