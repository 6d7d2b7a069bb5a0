"""Helpers that ask about a process group."""

from mcompat.engine import Patch
from mcompat.patches._declare import backport, on

PATCHES = [
    Patch(
        id="group-helpers",
        symptom="ImportError: cannot import name 'get_tensor_model_parallel_group_if_none' from 'megatron.core.utils'",
        doc="""`utils.get_tensor_model_parallel_group_if_none`, `get_pg_rank` and `get_pg_size` exist from 0.13, and
        `get_pg_src_rank` from 0.16. They are added in full.""",
        when=on(">=0.11,<0.16"),
        actions=[
            *backport(
                "utils", "get_tensor_model_parallel_group_if_none get_pg_rank get_pg_size", "groups.helpers", "<0.13"
            ),
            *backport("utils", "get_pg_src_rank", "groups.helpers"),
        ],
    ),
]
