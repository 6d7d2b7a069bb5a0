"""Scale the loss under context parallelism on 0.11 and 0.12 as later releases do. Opt-in: it changes the gradients.

From 0.13 the schedule multiplies the loss by the context-parallel size if the loss function returns two values, and
not if it returns three. 0.11 never multiplies; 0.12 always does, unless `calculate_per_token_loss` is set. With that
setting, 0.13 also sums the count of tokens over the context-parallel ranks, where 0.11 and 0.12 expect the loss
function to have done so.

Do not turn it on under a framework that corrects for the release itself, as ms-swift 3.12 does.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, wrap
from mcompat.patches.pipeline._losses import editing_losses
from mcompat.versions import matches


def align(original: Function) -> Function:
    always_scales = matches(">=0.12")

    def rescale(config: Any, values: Any) -> Any:
        from megatron.core import parallel_state

        size = parallel_state.get_context_parallel_world_size()
        if size > 1 and len(values) == 2 and not always_scales:
            values[0].mul_(size)  # in place, like the schedule: a report may share the tensor
        elif size > 1 and len(values) == 3 and always_scales and not config.calculate_per_token_loss:
            values[0].mul_(1 / size)
        return values

    return editing_losses(original, rescale)


def count_every_share(original: Function) -> Function:
    def finalize_model_grads(model: Any, num_tokens: Any = None, *args: Any, **kwargs: Any) -> Any:
        import torch
        from megatron.core import parallel_state

        if num_tokens is not None and parallel_state.get_context_parallel_world_size() > 1:
            torch.distributed.all_reduce(num_tokens, group=parallel_state.get_context_parallel_group())
        return original(model, num_tokens, *args, **kwargs)

    return finalize_model_grads


# No probe: 0.12 and 0.13 differ by one multiplication, and a wrong guess would scale every gradient.
PATCH = Patch(
    id="cp-loss-scale",
    symptom="Gradients under context parallelism differ from later releases' by a factor of the group's size",
    when={"megatron-core": ">=0.11,<0.13"},
    opt_in=True,
    kind="alignment",
    actions=[
        wrap("megatron.core.pipeline_parallel.schedules:forward_step", align),
        wrap("megatron.core.distributed.finalize_model_grads:finalize_model_grads", count_every_share),
    ],
)
