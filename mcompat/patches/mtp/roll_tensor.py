"""`roll_tensor` takes `cp_group` from 0.14, `packed_seq_params` from 0.16, and three more arguments from 0.20.

Dropping either of the first two would move labels across sequence or rank boundaries. Where the release lacks one that
the call needs, mcompat does the roll: one token to the left, within each sequence, across the ranks of the group.
`return_sum` and `fill_value` are honoured on every release, the latter also for the zigzag layout, where 0.20 and 0.21
raise. `fill_value` is not added to the signature, because verl changes its masks when it finds it there.

Refused: `cp_layout="contiguous"` before 0.20 and, in mcompat's own roll, any shift but -1, and gradients across ranks.

It can go when 0.19 is no longer supported and Megatron fills zigzag rolls.
"""

from __future__ import annotations

from mcompat.engine import Function, Patch, has_parameter, wrap
from mcompat.patches._declare import by_position, on

_TARGET = "megatron.core.transformer.multi_token_prediction:roll_tensor"


def complete(original: Function) -> Function:
    from mcompat.patches.mtp.impl.rolling import completing

    return completing(original)


PATCH = Patch(
    id="roll-tensor",
    symptom="TypeError: roll_tensor() got an unexpected keyword argument 'packed_seq_params'",
    when=on(">=0.12"),
    actions=[wrap(_TARGET, complete, needed=has_parameter("tensor"))],
    covers=[
        *(f"{_TARGET}({name})" for name in ("cp_group", "packed_seq_params", "return_sum", "fill_value")),
        by_position(_TARGET, 3, "cp_group", "packed_seq_params", "return_sum", "cp_layout", "fill_value"),
    ],
    refuses=[f"{_TARGET}(cp_layout)"],
)
