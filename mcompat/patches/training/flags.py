"""`megatron.training` defines `--wandb-run-id` from 0.21, a flag that frameworks such as slime add to its parser.

A framework's definition of this flag replaces Megatron's. Both store the run's id under the same name. Any other flag
that is defined twice is still an error.

It can go when frameworks stop defining the flag.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, mentions, wrap

FLAG = "--wandb-run-id"


def yield_flag(original: Function) -> Function:
    def add_megatron_arguments(*args: Any, **kwargs: Any) -> Any:
        parser = original(*args, **kwargs)
        options = parser._optionals  # the group that `parser.add_argument` adds a flag to
        fail = options._handle_conflict_error

        # argparse's public `conflict_handler="resolve"` would hide every other clash as well.
        def handle(action: Any, clashes: Any) -> None:
            only_ours = [flag for flag, _ in clashes] == [FLAG]
            (options._handle_conflict_resolve if only_ours else fail)(action, clashes)

        options._handle_conflict_error = handle
        return parser

    return add_megatron_arguments


PATCH = Patch(
    id="training-args-wandb-run-id",
    symptom=f"argparse.ArgumentError: argument {FLAG}: conflicting option string: {FLAG}",
    when={"megatron-core": ">=0.21"},
    actions=[
        wrap("megatron.training.arguments:add_megatron_arguments", yield_flag, confirm=mentions("_add_logging_args"))
    ],
)
