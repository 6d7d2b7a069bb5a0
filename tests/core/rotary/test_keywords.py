"""Rotary tables on two real context-parallel ranks, against the table that stock Megatron builds on one."""

import types

import pytest
import torch

from mcompat.errors import UsageError
from mcompat.versions import matches
from tests.support import models
from tests.support.processes import patched, stock

KINDS = ["plain", "yarn", *(["multimodal"] if matches(">=0.12") else [])]
SHARES = [[0, 1, 6, 7], [2, 3, 4, 5]]


def rotary(kind):
    """A function from keywords to a table of eight positions."""
    from megatron.core.models.common.embeddings import rotary_pos_embedding, yarn_rotary_pos_embedding

    if kind == "plain":
        module, args = rotary_pos_embedding.RotaryEmbedding(12, 1.0), (8, 0)
    elif kind == "yarn":
        module, args = yarn_rotary_pos_embedding.YarnRotaryEmbedding(12, scaling_factor=4.0), (8, 0)
    else:
        module = rotary_pos_embedding.MultimodalRotaryEmbedding(12, 1.0)
        args = (torch.arange(24).view(3, 1, 8), [2, 2, 2])

    def table(*more, **keywords):
        result = module(*args, *more, **keywords)
        return result[0] if kind == "yarn" else result

    return table


def whole_tables():
    models.initialize()
    return {kind: rotary(kind)() for kind in KINDS}


def tables_by_spelling():
    from megatron.core import parallel_state
    from megatron.core.packed_seq_params import PackedSeqParams

    models.initialize(context_parallel_size=2)
    alone, pair = parallel_state.get_tensor_model_parallel_group(), parallel_state.get_context_parallel_group()
    thd, sbhd = PackedSeqParams(qkv_format="thd"), PackedSeqParams(qkv_format="sbhd")
    tables = {}
    for kind in KINDS:
        table = rotary(kind)
        tables[kind] = {
            "whole": [
                table(packed_seq=True),
                table(packed_seq_params=thd),
                table(packed_seq=True, cp_group=pair),
                table(cp_group=alone),
                table(packed_seq_params=types.SimpleNamespace(qkv_format="sbhd", cp_group=alone)),
                table(True),
                table(False, alone),
            ],
            # After the whole table, which a cache must not serve again.
            "share": [table(), table(packed_seq_params=None), table(packed_seq_params=sbhd), table(cp_group=pair)],
        }
    with pytest.raises(UsageError, match="contradicts"):
        table(packed_seq=True, packed_seq_params=sbhd)
    with pytest.raises(UsageError, match="different groups"):
        table(cp_group=pair, packed_seq_params=types.SimpleNamespace(qkv_format="thd", cp_group=alone))
    return tables


def test_every_spelling_gives_the_right_rows():
    whole = stock(whole_tables)
    assert whole["plain"][:, 0, 0, 0].tolist() == list(range(8))
    for rows, tables in zip(SHARES, patched(tables_by_spelling, ranks=2), strict=True):
        for kind in KINDS:
            assert all(torch.equal(table, whole[kind]) for table in tables[kind]["whole"]), kind
            assert all(torch.equal(table, whole[kind][rows]) for table in tables[kind]["share"]), kind


def reject_the_keyword():
    models.initialize()
    for kind in KINDS:
        with pytest.raises(TypeError, match="unexpected keyword argument 'packed_seq_params'"):
            rotary(kind)(packed_seq_params=None)


def test_stock_rejects_packed_seq_params():
    stock(reject_the_keyword)
