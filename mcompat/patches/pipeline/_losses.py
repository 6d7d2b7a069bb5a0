"""Where the schedule calls the loss function and sets the scales of the side losses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mcompat.engine import Action, Function, mentions, wrap
from mcompat.patches._declare import on
from mcompat.patches.attention._shared import Argument

_SCHEDULES = "megatron.core.pipeline_parallel.schedules"
# Gets the config and what the loss function returned.
Edit = Callable[[Any, Any], Any]


def wrap_loss_step(make: Callable[[Any], Function], before: str) -> list[Action]:
    return [
        wrap(f"{_SCHEDULES}:{name}", make, needed=mentions("set_loss_scale"), when=on(releases))
        for name, releases in (("forward_step", "<0.14"), ("forward_step_calc_loss", f">=0.14,<{before}"))
    ]


def editing_losses(original: Function, edit: Edit) -> Function:
    """A wrapper of the step that passes each result of the loss function through `edit`."""
    configuration, loss_function = Argument(original, "config"), Argument(original, "loss_func")
    step_function = Argument(original, "forward_step_func")

    def step(*args: Any, **kwargs: Any) -> Any:
        config, given = configuration.get(args, kwargs), step_function.get(args, kwargs)

        def edited(function: Function) -> Function:
            def loss(*args: Any, **kwargs: Any) -> Any:
                values = function(*args, **kwargs)
                return values if kwargs.get("non_loss_data") else edit(config, values)

            return loss

        def forward(*args: Any, **kwargs: Any) -> Any:
            output, function = given(*args, **kwargs)
            return output, edited(function)

        if given is None:
            args = loss_function.set(args, kwargs, edited(loss_function.get(args, kwargs)))
        else:
            args = step_function.set(args, kwargs, forward)
        return original(*args, **kwargs)

    return step
