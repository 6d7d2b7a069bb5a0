"""The Qwen3-VL faults that only git checkouts have, on stand-in classes with those checkouts' signatures."""

import sys
from types import SimpleNamespace

import pytest
import torch

import mcompat
from tests.bridges.drivers import BRIDGE, error_of, run, start
from tests.bridges.tiers import EACH_BRIDGE

pytestmark = EACH_BRIDGE

ROTARY, LOSS_MASK = f"{BRIDGE}-qwen3-vl-rotary", f"{BRIDGE}-qwen3-vl-loss-mask"
POSITIONS = torch.arange(8)
SHARES = [[0, 1, 6, 7], [2, 3, 4, 5]]


def install(takes_mask=False):
    """Returns the rotary classes and the model class, which sit where the checkouts have theirs."""
    from megatron.core import parallel_state
    from megatron.core.models.common.embeddings.rope_utils import get_pos_emb_on_this_cp_rank

    class Uncut(torch.nn.Module):
        def forward(self, position_ids, mrope_section=None):
            return position_ids

    class UncutMoE(torch.nn.Module):
        def forward(self, position_ids, mrope_section):
            return position_ids

    class Cut(torch.nn.Module):
        is_thd_format = False

        def forward(self, position_ids, mrope_section):
            if self.is_thd_format or parallel_state.get_context_parallel_world_size() == 1:
                return position_ids
            return get_pos_emb_on_this_cp_rank(position_ids, 0, parallel_state.get_context_parallel_group())

    class Model:
        def forward(self, input_ids, labels=None, extra_block_kwargs=None):
            return dict(labels=labels, **(extra_block_kwargs or {}))

    class FixedModel:
        def forward(self, input_ids, loss_mask=None, extra_block_kwargs=None):
            return loss_mask, extra_block_kwargs

    model = FixedModel if takes_mask else Model
    if BRIDGE == "mbridge":
        home, file, rotary = "mbridge.models.qwen3_vl", "rope_utils", {"Qwen3VLMultimodalRotaryEmbedding": Cut}
    else:
        home, file = "megatron.bridge.models.qwen_vl.modelling_qwen3_vl", "rope"
        rotary = {"Qwen3VLTextRotaryEmbedding": Uncut, "Qwen3VLMoETextRotaryEmbedding": UncutMoE}
    sys.modules[f"{home}.{file}"] = SimpleNamespace(**rotary)
    sys.modules[f"{home}.model"] = SimpleNamespace(Qwen3VLModel=model)
    return list(rotary.values()), model


def states():
    return [status.state for status in mcompat.status() if status.id in (ROTARY, LOSS_MASK)]


def test_the_patches_stay_off_on_the_wheel():
    assert run(states) == ["not-needed", "not-needed"]


def tables(cp, packed, patched=True):
    from megatron.core import parallel_state

    start(cp=cp)
    classes, _ = install()
    if patched:
        mcompat.apply()
    params = SimpleNamespace(qkv_format="thd") if packed else None
    requests = [
        {"packed_seq_params": params},
        {"packed_seq": packed, "cp_group": parallel_state.get_context_parallel_group()},
    ]
    return [cls()(POSITIONS, [1], **request).tolist() for cls in classes for request in requests]


def test_rotary_symptom():
    with pytest.raises(TypeError, match="unexpected keyword argument 'packed_seq_params'"):
        run(tables, 1, True, patched=False)


@pytest.mark.parametrize(("cp", "packed"), [(1, False), (1, True), (2, True)])
def test_the_whole_table(cp, packed):
    for found in run(tables, cp, packed, ranks=cp):
        assert found == [POSITIONS.tolist()] * len(found)


@pytest.mark.core(">=0.13")
def test_an_unpacked_batch_under_context_parallelism():
    if BRIDGE == "mbridge":
        assert run(tables, 2, False, ranks=2) == [[share] * 2 for share in SHARES]
    else:
        assert all("never cut" in error for error in run(error_of, tables, 2, False, ranks=2))


def masks(takes_mask=False, patched=True):
    _, model = install(takes_mask)
    if patched:
        mcompat.apply()
    if takes_mask:
        return model().forward(0, loss_mask="mask"), states()[1]
    return [
        model().forward(0, "labels", loss_mask="mask"),
        model().forward(0, "labels", {"other": 1}, loss_mask="mask"),
        model().forward(0, loss_mask=None),
    ]


def test_loss_mask_symptom():
    with pytest.raises(TypeError, match="unexpected keyword argument 'loss_mask'"):
        run(masks, patched=False)


def test_the_mask_reaches_the_language_model():
    given = {"labels": "labels", "loss_mask": "mask"}
    assert run(masks) == [given, {**given, "other": 1}, {"labels": None}]


def test_a_model_that_takes_the_mask_is_left_alone():
    assert run(masks, takes_mask=True) == (("mask", None), "not-needed")
