"""To 0.14, a micro-batch in which no token counts turns every gradient into NaN.

The schedule divides the loss by the count that a loss function of three values returns. Under context parallelism it
is enough for one rank's share to be empty. A count of zero is taken as one, as on 0.15. It can go when that is the
oldest release.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch
from mcompat.patches._noticing import corrected_if
from mcompat.patches.pipeline._losses import editing_losses, wrap_loss_step

ID = "empty-microbatch"


def never_zero(config: Any, values: Any) -> Any:
    if len(values) != 3 or config.calculate_per_token_loss:
        return values
    loss, count, report = values
    corrected_if(empty := count == 0, ID, "a micro-batch in which no token counts would make the gradients NaN")
    return loss, count + empty, report


def avoid_division_by_zero(original: Function) -> Function:
    return editing_losses(original, never_zero)


PATCH = Patch(
    id=ID,
    symptom="NaN gradients after a micro-batch whose loss mask is all zero",
    when={"megatron-core": ">=0.11,<0.15"},
    kind="correction",
    actions=wrap_loss_step(avoid_division_by_zero, before="0.15"),
)
