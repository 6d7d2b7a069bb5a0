"""`apply_rotary_pos_emb` and `_apply_rotary_pos_emb_thd` take `cp_group` from 0.13.

Earlier releases use the global context-parallel group. Only a group's size and this rank's place in it matter, and
only for packed input, so the keyword is accepted where those equal the global group's. Any other is refused.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, lacks_parameter, refuse, wrap
from mcompat.patches.attention._shared import Argument

_TARGETS = [
    f"megatron.core.models.common.embeddings.rope_utils:{name}"
    for name in ("apply_rotary_pos_emb", "_apply_rotary_pos_emb_thd")
]


def accept_group(original: Function) -> Function:
    boundaries = Argument(original, "cu_seqlens")

    def rotate(*args: Any, cp_group: Any = None, **kwargs: Any) -> Any:
        if cp_group is not None and boundaries.get(args, kwargs) is not None:
            from megatron.core import parallel_state

            place = parallel_state.get_context_parallel_rank(), parallel_state.get_context_parallel_world_size()
            if (cp_group.rank(), cp_group.size()) != place:
                refuse("a cp_group for packed rope other than the global one", since="0.13")
        return original(*args, **kwargs)

    return rotate


PATCH = Patch(
    id="apply-rotary-cp-group",
    symptom="TypeError: apply_rotary_pos_emb() got an unexpected keyword argument 'cp_group'",
    when={"megatron-core": ">=0.11,<0.13"},
    actions=[wrap(target, accept_group, needed=lacks_parameter("cp_group")) for target in _TARGETS],
    refuses=[f"{target}(cp_group)" for target in _TARGETS],
)
