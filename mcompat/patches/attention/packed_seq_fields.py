"""`PackedSeqParams` gains `cp_group` and `local_cp_size` in 0.16, and more fields after that.

Older releases always use the global context-parallel group, so they take that group and its size, and refuse any
other. The later fields are taken at their neutral values. None of them joins `dataclasses.fields(PackedSeqParams)`,
which Megatron hands to TransformerEngine as keywords.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Patch, refuse
from mcompat.engine.fields import Field
from mcompat.patches.config.neutral_fields import accept, keywords
from mcompat.patches.config.neutral_values import PACKED_SEQ

PARAMS = "megatron.core.packed_seq_params:PackedSeqParams"
WHY = "its attention always uses the global context-parallel group"


def check_group(group: Any) -> None:
    from megatron.core import parallel_state
    from torch.distributed import get_process_group_ranks

    if group is None or group is (ours := parallel_state.get_context_parallel_group(check_initialized=False)):
        return
    if ours is None or get_process_group_ranks(group) != get_process_group_ranks(ours):
        refuse("PackedSeqParams with a cp_group of its own", since="0.16", why=WHY)


def check_size(size: int | None) -> None:
    from megatron.core import parallel_state

    if size is not None and size != parallel_state.get_context_parallel_world_size():
        refuse(f"PackedSeqParams(local_cp_size={size!r})", since="0.16", why=WHY)


PATCH = Patch(
    id="packed-seq-params-fields",
    symptom="TypeError: PackedSeqParams.__init__() got an unexpected keyword argument 'cp_group'",
    when={"megatron-core": ">=0.11,<0.21"},
    actions=[
        accept(PARAMS, PACKED_SEQ, Field("cp_group", check=check_group), Field("local_cp_size", check=check_size))
    ],
    covers=keywords({PARAMS: PACKED_SEQ}, inert=True),
    refuses=[*keywords({PARAMS: PACKED_SEQ}, inert=False), f"{PARAMS}(cp_group)", f"{PARAMS}(local_cp_size)"],
)
