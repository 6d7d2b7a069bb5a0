"""`get_batch_on_this_cp_rank` gained `cp_group` in 0.16, and in 0.18 a required flag before it, renamed in 0.21.

Each form works on every release: `(batch)`, `(batch, cp_group)` and `(batch, False, cp_group)`, with the flag as
`is_hybrid_cp` or `dynamic_cp`. In the first two, no group means the context-parallel group, as it did up to 0.17; from
0.18 Megatron would take the whole world.

Refused where the release has no such thing: a true flag, packed batches (`cu_seqlens`), contiguous splitting and,
before 0.16, a group other than the default one.

It can go when frameworks agree on one form.
"""

from __future__ import annotations

from mcompat.engine import Function, Patch, has_parameter, wrap
from mcompat.patches._declare import by_position, on

_TARGET = "megatron.core.utils:get_batch_on_this_cp_rank"


def accept_every_form(original: Function) -> Function:
    from mcompat.patches.utils.impl.cp_batch import translating

    return translating(original)


PATCH = Patch(
    id="cp-batch-arguments",
    symptom="TypeError: get_batch_on_this_cp_rank() missing 1 required positional argument: 'is_hybrid_cp'",
    when=on(">=0.11"),
    actions=[wrap(_TARGET, accept_every_form, needed=has_parameter("batch"))],
    covers=[
        *(f"{_TARGET}({name})" for name in ("cp_group", "hybrid_cp_group_func", "dynamic_cp_group_func")),
        by_position(_TARGET, 1, "cp_group"),
        by_position(_TARGET, 1, "is_hybrid_cp", "cp_group", "hybrid_cp_group_func", "use_per_sequence_balancing"),
    ],
    refuses=[
        f"{_TARGET}({name})"
        for name in ("is_hybrid_cp", "dynamic_cp", "use_per_sequence_balancing", "use_contiguous_cp")
    ],
)
