"""Scale the loss under context parallelism on 0.11 and 0.12 as later releases do. Opt-in: it changes the gradients.

From 0.13 the schedule multiplies the loss by the context-parallel size if the loss function returns two values, and
not if it returns three. 0.11 never multiplies; 0.12 always does, unless `calculate_per_token_loss` is set.
Do not turn it on under a framework that corrects for the release itself, as ms-swift 3.12 does.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, signature_of, wrap
from mcompat.versions import matches


def rescaled(forward_step_func: Function, factors: dict[int, float]) -> Function:
    """`factors` holds the factor for each number of values that the loss function may return."""

    def step(*args: Any, **kwargs: Any) -> Any:
        output, loss_func = forward_step_func(*args, **kwargs)

        def loss(*args: Any, **kwargs: Any) -> Any:
            values = loss_func(*args, **kwargs)
            if not kwargs.get("non_loss_data") and len(values) in factors:
                values[0].mul_(factors[len(values)])  # in place, like the schedule: a report may share the tensor
            return values

        return output, loss

    vars(step)["rescaled"] = True
    return step


def align(original: Function) -> Function:
    signature, always_scales = signature_of(original), matches(">=0.12")

    def forward_step(*args: Any, **kwargs: Any) -> Any:
        from megatron.core import parallel_state

        if (size := parallel_state.get_context_parallel_world_size()) <= 1:
            return original(*args, **kwargs)
        call = signature.bind(*args, **kwargs)
        function, per_token = call.arguments["forward_step_func"], call.arguments["config"].calculate_per_token_loss
        if not hasattr(function, "rescaled") and not (always_scales and per_token):
            call.arguments["forward_step_func"] = rescaled(function, {3: 1 / size} if always_scales else {2: size})
        return original(*call.args, **call.kwargs)

    return forward_step


# No probe: 0.12 and 0.13 differ by one multiplication, and a wrong guess would scale every gradient.
PATCH = Patch(
    id="cp-loss-scale",
    symptom="Gradients under context parallelism differ from later releases' by a factor of the group's size",
    when={"megatron-core": ">=0.11,<0.13"},
    opt_in=True,
    kind="alignment",
    actions=[wrap("megatron.core.pipeline_parallel.schedules:forward_step", align)],
)
