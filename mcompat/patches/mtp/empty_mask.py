"""To 0.16, multi-token prediction turns every gradient into NaN after a micro-batch in which no token counts.

It divides by the sum of the shifted loss mask, which is also zero for a context-parallel rank that holds only prompts.
Such a sum is taken as one, as on 0.17, so a framework's own guard has nothing left to do. The patch can go when 0.17 is
the oldest release.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from mcompat.engine import Function, Patch, has_parameter, wrap
from mcompat.patches._noticing import corrected_if
from mcompat.patches._shadow import setting
from mcompat.patches.attention._shared import Argument
from mcompat.patches.mtp._targets import ROLL, wrap_loss

ID = "mtp-empty-mask"
# The loss mask, as far as it has been shifted.
_mask: ContextVar[Any] = ContextVar("mask", default=None)


def follow_the_mask(original: Function) -> Function:
    mask = Argument(original, "loss_mask")

    def compute_loss(*args: Any, **kwargs: Any) -> Any:
        if not args[0].config.mtp_num_layers:
            return original(*args, **kwargs)
        with setting(_mask, mask.get(args, kwargs)):
            return original(*args, **kwargs)

    return compute_loss


def never_sum_to_zero(original: Function) -> Function:
    def roll_tensor(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        rolled, total = original(tensor, *args, **kwargs)
        if total is None or tensor is not _mask.get():
            return rolled, total
        _mask.set(rolled)
        corrected_if(
            empty := total == 0, ID, "a micro-batch in which no token counts would make the prediction loss NaN"
        )
        return rolled, total + empty

    return roll_tensor


PATCH = Patch(
    id=ID,
    symptom="With multi-token prediction, NaN gradients after a micro-batch whose loss mask is all zero",
    when={"megatron-core": ">=0.12,<0.17"},
    kind="correction",
    actions=[*wrap_loss(follow_the_mask)[:2], wrap(ROLL, never_sum_to_zero, needed=has_parameter("tensor"))],
)
