"""torch's private `_validate_global_plan` returned whether a save plan is valid; by 2.13 it returns a list of errors.

ROLL and older ms-swift replace it with a faster one that returns True, which torch now takes for a failure. While
Megatron plans a save, the patch translates such a replacement's answer. torch's own function is left alone. 0.21 has a
validator of its own.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, mentions, wrap


def expects_a_list(_: object) -> bool:
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner

    return mentions("join")(getattr(DefaultSavePlanner, "_create_global_plan", None))


def translate_replacement(original: Function) -> Function:
    def create_global_plan(self: Any, all_plans: Any) -> Any:
        from torch.distributed.checkpoint import default_planner

        validate = default_planner._validate_global_plan
        if getattr(validate, "__globals__", None) is vars(default_planner):
            return original(self, all_plans)

        def as_errors(*args: Any, **kwargs: Any) -> Any:
            answer = validate(*args, **kwargs)
            if isinstance(answer, bool):
                return [] if answer else ["the program's own validator rejected it"]
            return answer

        default_planner._validate_global_plan = as_errors
        try:
            return original(self, all_plans)
        finally:
            default_planner._validate_global_plan = validate

    return create_global_plan


PATCH = Patch(
    id="checkpoint-plan-validator",
    symptom="TypeError: can only join an iterable, when saving with a replaced _validate_global_plan",
    when={"megatron-core": ">=0.11,<0.21"},
    actions=[
        wrap(
            "megatron.core.dist_checkpointing.strategies.torch:MCoreSavePlanner.create_global_plan",
            translate_replacement,
            needed=expects_a_list,
        )
    ],
)
