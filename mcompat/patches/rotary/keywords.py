"""The plain, YaRN and multimodal rotary classes take `packed_seq`, `cp_group` and `packed_seq_params`.

Under context parallelism a rotary class returns this rank's share of its table, unless the batch is packed: then
attention needs the whole table. Callers say which they want in three ways, and no release takes them all.

| Keyword | Plain | YaRN | Multimodal |
|---|---|---|---|
| `packed_seq` | all | from 0.14 | from 0.21 |
| `cp_group` | from 0.16 | from 0.16 | from 0.16 |
| `packed_seq_params` | none | none | none |

Each is translated, because dropping one rotates queries by the wrong positions without an error.
`packed_seq_params` means `packed_seq=(qkv_format == "thd")` and its own `cp_group`. Keywords that contradict each
other are refused. On 0.12 the multimodal class cuts the batch axis instead of the sequence; that is corrected too.

It can go when no framework targets the development snapshots that pass `packed_seq_params`.
"""

from __future__ import annotations

import copy
import functools
from typing import Any

from mcompat.engine import Function, Patch, lacks_parameter, mentions, signature_of, wrap
from mcompat.patches._declare import by_position

_PACKAGE = "megatron.core.models.common.embeddings"
_PLAIN = f"{_PACKAGE}.rotary_pos_embedding:RotaryEmbedding.forward"
_YARN = f"{_PACKAGE}.yarn_rotary_pos_embedding:YarnRotaryEmbedding.forward"
_MULTIMODAL = f"{_PACKAGE}.rotary_pos_embedding:MultimodalRotaryEmbedding.forward"
_FORMS = (("packed_seq", "cp_group"), ("packed_seq_params",), ("cp_group", "packed_seq"))
_KEYWORDS = ("packed_seq", "cp_group", "packed_seq_params")


def allow_whole_tables(original: Function) -> Function:
    from mcompat.patches.rotary.impl.tables import scope

    def get_pos_emb_on_this_cp_rank(pos_emb: Any, *args: Any, **kwargs: Any) -> Any:
        return pos_emb if scope.whole_tables else original(pos_emb, *args, **kwargs)

    return get_pos_emb_on_this_cp_rank


def translate_for_lengths(original: Function) -> Function:
    from mcompat.patches.rotary.impl.tables import read_request, share_of, whole_tables

    native = signature_of(original).parameters

    @functools.lru_cache(maxsize=32)
    def uncut(self: Any, max_seq_len: int, offset: int) -> Any:
        with whole_tables():  # a copy, so that Megatron's cache never serves this table for a rank's share
            return original(copy.copy(self), max_seq_len, offset)

    def forward(
        self: Any,
        max_seq_len: int,
        offset: int = 0,
        *args: Any,
        packed_seq: bool = False,
        cp_group: Any = None,
        packed_seq_params: Any = None,
        **kwargs: Any,
    ) -> Any:
        packed_seq, cp_group = read_request(args, packed_seq, cp_group, packed_seq_params)
        if not packed_seq and cp_group is None:
            return original(self, max_seq_len, offset, **kwargs)
        if "cp_group" in native:
            return original(self, max_seq_len, offset, packed_seq=packed_seq, cp_group=cp_group, **kwargs)
        if "packed_seq" in native:
            whole = original(self, max_seq_len, offset, packed_seq=True, **kwargs)
        else:
            whole = uncut(self, max_seq_len, offset, **kwargs)
        if packed_seq:
            return whole
        if isinstance(whole, tuple):  # YaRN's table comes with its scale
            return share_of(whole[0], cp_group.rank(), cp_group.size()), *whole[1:]
        return share_of(whole, cp_group.rank(), cp_group.size())

    return forward


def translate_for_positions(original: Function) -> Function:
    from mcompat.patches.rotary.impl.tables import read_request, share_of, whole_tables

    native = signature_of(original).parameters
    # mcore-bridge's own `forward` never cuts: its callers pass positions that are this rank's share already.
    cuts = mentions("get_pos_emb_on_this_cp_rank")(original)

    def forward(
        self: Any,
        position_ids: Any,
        mrope_section: Any,
        *args: Any,
        packed_seq: bool = False,
        cp_group: Any = None,
        packed_seq_params: Any = None,
        **kwargs: Any,
    ) -> Any:
        from megatron.core import parallel_state

        packed_seq, cp_group = read_request(args, packed_seq, cp_group, packed_seq_params)
        if "packed_seq" in native:
            kwargs["packed_seq"] = packed_seq
        if "cp_group" in native and ("packed_seq" in native or not packed_seq):
            return original(self, position_ids, mrope_section, cp_group=cp_group, **kwargs)
        with whole_tables():
            whole = original(self, position_ids, mrope_section, **kwargs)
        if packed_seq or (cp_group is None and not cuts):
            return whole
        if cp_group is None and not hasattr(self, "cp_group"):
            ranks = parallel_state.get_context_parallel_world_size()  # 0 without process groups
            return share_of(whole, parallel_state.get_context_parallel_rank(), ranks) if ranks > 1 else whole
        group = self.cp_group if cp_group is None else cp_group
        return whole if group is None else share_of(whole, group.rank(), group.size())

    return forward


PATCH = Patch(
    id="rotary-keywords",
    symptom="TypeError: RotaryEmbedding.forward() got an unexpected keyword argument 'packed_seq_params'",
    when={"megatron-core": ">=0.11"},
    actions=[
        wrap(
            f"{_PACKAGE}.rope_utils:get_pos_emb_on_this_cp_rank", allow_whole_tables, confirm=mentions("index_select")
        ),
        wrap(_PLAIN, translate_for_lengths, needed=lacks_parameter(*_KEYWORDS)),
        wrap(_YARN, translate_for_lengths, needed=lacks_parameter(*_KEYWORDS)),
        wrap(
            _MULTIMODAL, translate_for_positions, needed=lacks_parameter(*_KEYWORDS), when={"megatron-core": ">=0.12"}
        ),
    ],
    covers=[
        *(f"{target}({keyword})" for target in (_PLAIN, _YARN, _MULTIMODAL) for keyword in _KEYWORDS),
        *(by_position(target, 2, *form) for target in (_PLAIN, _YARN, _MULTIMODAL) for form in _FORMS),
    ],
)
