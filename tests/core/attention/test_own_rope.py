"""Frameworks make a rotary table with a row for each of a rank's tokens, and bring a rope of their own to read it."""

from unittest import mock

import pytest
import torch

from mcompat.errors import UsageError
from tests.core.attention import batches
from tests.support import models
from tests.support.processes import patched

LENGTHS = (8, 4, 12, 8)  # a rank has more tokens than the longest sequence, so its rows would pass for positions


def rotate_tokens(t, table, *_):
    from megatron.core.models.common.embeddings.rope_utils import _apply_rotary_pos_emb_bshd

    return _apply_rotary_pos_emb_bshd(t[:, None], table)[:, 0]


def as_ms_swift(model):
    from megatron.core.models.common.embeddings import rope_utils

    rope_utils._apply_rotary_pos_emb_thd = lambda t, cu_seqlens, table, *_, **__: rotate_tokens(t, table)


def as_roll(model):
    from megatron.core.transformer import attention

    attention.apply_rotary_pos_emb = lambda t, table, **_: rotate_tokens(t, table)


def as_the_bridges(model):
    def forward(self, hidden_states, *args, rotary_pos_emb, packed_seq_params, **kwargs):
        query, key, value = (part[:, 0] for part in self.get_query_key_value_tensors(hidden_states))
        query, key = (rotate_tokens(part, rotary_pos_emb) for part in (query, key))
        options = {"attn_mask_type": self.attn_mask_type, "packed_seq_params": packed_seq_params}
        return self.linear_proj(self.core_attention(query, key, value, None, **options).reshape(len(query), 1, -1))

    for layer in model.decoder.layers:
        layer.self_attention.__class__ = type("Own", (type(layer.self_attention),), {"forward": forward})


def own_share(tensor, axis):
    return torch.cat([batches.share(part, axis) for part in tensor.split(LENGTHS, axis)], axis)


def packed(kind, replace_rope):
    models.initialize(context_parallel_size=2)
    model = batches.build(kind, context_parallel_size=2)
    replace_rope(model)
    if kind == "mrope":
        model.register_forward_pre_hook(lambda _, given: (given[0], own_share(given[1], -1), *given[2:]))
    else:
        positions = own_share(torch.cat([torch.arange(length) for length in LENGTHS]), 0)
        model.rotary_pos_emb.register_forward_hook(lambda _, __, table: table[positions])
    return batches.packed(model, LENGTHS)


def one_by_one(kind):
    models.initialize()
    return batches.one_by_one(batches.build(kind), LENGTHS)


@pytest.mark.parametrize("kind", ["rope", pytest.param("mrope", marks=pytest.mark.core(">=0.12"))])
@pytest.mark.parametrize("replace_rope", [as_ms_swift, as_roll, as_the_bridges])
def test_it_gives_the_results_of_each_sequence_alone(replace_rope, kind, each_spec):
    batches.assert_same(patched(packed, kind, replace_rope, ranks=2), patched(one_by_one, kind))


@pytest.mark.core(">=0.12")
def test_megatrons_own_rope_still_refuses_one_ranks_positions(each_spec):
    with pytest.raises(UsageError, match="position_ids for all 32 tokens"):
        patched(packed, "mrope", id, ranks=2)


def wrapped_rope():
    """As a profiler's: the call goes on to Megatron's own function."""
    from megatron.core.models.common.embeddings import rope_utils

    original = rope_utils._apply_rotary_pos_emb_thd
    return mock.patch.object(rope_utils, "_apply_rotary_pos_emb_thd", lambda *args, **kwargs: original(*args, **kwargs))


def behind_a_wrapper(kind, ranks):
    models.initialize(context_parallel_size=ranks)
    with wrapped_rope():
        return batches.packed(batches.build(kind, context_parallel_size=ranks), LENGTHS, multiple=8)


@pytest.mark.parametrize("kind", ["rope", "latent", pytest.param("mrope", marks=pytest.mark.core(">=0.12"))])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_wrapper_that_only_passes_the_call_on_changes_nothing(kind, ranks, each_spec):
    batches.assert_same(patched(behind_a_wrapper, kind, ranks, ranks=ranks), patched(one_by_one, kind))
