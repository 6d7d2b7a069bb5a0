"""Qwen2-MoE's shared expert has a gate."""

import pytest

import mcompat
from tests.bridges.drivers import assert_round_trip, distance, logits, round_trip, run
from tests.bridges.tiers import EACH_BRIDGE

pytestmark = EACH_BRIDGE


@pytest.fixture
def saved(checkpoint):
    return checkpoint("qwen2_moe", head_dim=8, shared_expert_intermediate_size=40, norm_topk_prob=False)


@pytest.mark.parametrize(("ranks", "layout"), [(1, {}), (2, {"tp": 2})])
def test_round_trip(saved, ranks, layout):
    assert_round_trip(saved, run(round_trip, saved, ranks=ranks, **layout))


def as_published(saved):
    mcompat.apply(skip=["mbridge-shared-expert-gate", "mbridge-strict-loading"])
    return logits(saved)


def test_symptom(saved):
    assert distance(saved, run(as_published, saved)) > 0.1
