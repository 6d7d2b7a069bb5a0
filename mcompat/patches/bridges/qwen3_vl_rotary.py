"""Qwen3-VL's rotary classes reject the keywords that newer Megatron passes: `packed_seq_params`, `cp_group`.

No wheel has the fault. It is in the megatron-bridge 0.2 tags and in mbridge checkouts from September 2025 to January
2026, which carry the version strings of wheels, so only the signature decides.

Without context parallelism the keywords cannot matter. With it, a packed batch gets the whole table, as attention
needs. For an unpacked batch mbridge's class cuts the table itself; megatron-bridge's never does, so that is refused,
as is a group that the class cannot use.

It can go when nobody pins those checkouts.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mcompat.engine import Function, Patch, refuse
from mcompat.patches.bridges._qwen3_vl import MBRIDGE_VL, MEGATRON_BRIDGE_VL, rejects, wrap_if_present
from mcompat.patches.bridges._targets import MBRIDGE, MEGATRON_BRIDGE

Place = tuple[int, int]  # a rank, and the size of its group


def accepting_keywords(serve: Function) -> Callable[[Function], Function]:
    """`serve` gets the module, a call for its table, whether the batch is packed, and the asked and global places."""

    def make(original: Function) -> Function:
        from mcompat.patches.rotary.impl.tables import read_request

        def forward(
            self: Any,
            *args: Any,
            packed_seq: bool = False,
            cp_group: Any = None,
            packed_seq_params: Any = None,
            **kwargs: Any,
        ) -> Any:
            from megatron.core import parallel_state as state

            packed, group = read_request((), packed_seq, cp_group, packed_seq_params)
            default = state.get_context_parallel_rank(), max(state.get_context_parallel_world_size(), 1)
            asked = default if group is None else (group.rank(), group.size())
            return serve(self, lambda: original(self, *args, **kwargs), packed, asked, default)

        return forward

    return make


@accepting_keywords
def for_uncut_tables(rotary: Any, table: Function, packed: bool, asked: Place, default: Place) -> Any:
    if asked[1] > 1 and not packed:
        why = "its rotary table is never cut for a rank"
        refuse("Context parallelism on an unpacked Qwen3-VL batch", why=why, package="megatron-bridge")
    return table()


@accepting_keywords
def for_cut_tables(rotary: Any, table: Function, packed: bool, asked: Place, default: Place) -> Any:
    from mcompat.patches._shadow import attribute
    from mcompat.patches.rotary.impl.tables import share_of

    if getattr(rotary, "is_thd_format", False) or (asked == default and not (packed and default[1] > 1)):
        return table()
    if default[1] > 1 and not hasattr(rotary, "is_thd_format"):
        why = "this checkout cuts the rotary table for the global group, even for a packed batch"
        refuse("Context parallelism on this Qwen3-VL batch", why=why, package="mbridge")
    with attribute(rotary, "is_thd_format", True):
        return table() if packed else share_of(table(), *asked)


_SYMPTOM = "TypeError: Qwen3VLTextRotaryEmbedding.forward() got an unexpected keyword argument 'packed_seq_params'"
_NARROW = rejects("packed_seq_params")

PATCHES = (
    Patch(
        id="mbridge-qwen3-vl-rotary",
        symptom=_SYMPTOM.replace("Text", "Multimodal"),
        when=MBRIDGE,
        actions=[
            wrap_if_present(MBRIDGE_VL, "rope_utils:Qwen3VLMultimodalRotaryEmbedding.forward", for_cut_tables, _NARROW)
        ],
    ),
    Patch(
        id="megatron-bridge-qwen3-vl-rotary",
        symptom=_SYMPTOM,
        when=MEGATRON_BRIDGE,
        actions=[
            wrap_if_present(MEGATRON_BRIDGE_VL, f"rope:{name}.forward", for_uncut_tables, _NARROW)
            for name in ("Qwen3VLTextRotaryEmbedding", "Qwen3VLMoETextRotaryEmbedding")
        ],
    ),
)
