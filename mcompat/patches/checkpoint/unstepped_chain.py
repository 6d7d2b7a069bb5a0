"""A chain of optimizers still steps after it was asked for its state before its first step, as from 0.15.

0.14 then sets each parameter group's `step` to None, to which TransformerEngine's and apex's Adam cannot add one. A
model with expert parallelism has such a chain. The patch takes those entries out again. apex has not been run.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, mentions, wrap


def leave_uncounted(original: Function) -> Function:
    def _synchronize_steps(self: Any) -> Any:
        step = original(self)
        if step is None:
            for group in self.param_groups:
                group.pop("step", None)
        return step

    return _synchronize_steps


PATCH = Patch(
    id="unstepped-chain",
    symptom="TypeError: unsupported operand type(s) for +=: 'NoneType' and 'int', in FusedAdam.step",
    when={"megatron-core": ">=0.14,<0.15"},
    actions=[
        wrap(
            "megatron.core.optimizer.optimizer:ChainedOptimizer._synchronize_steps",
            leave_uncounted,
            needed=mentions("step"),
        )
    ],
)
