"""Logits equal to transformers', and every tensor exported as it was loaded."""

import pytest

from tests.bridges.drivers import assert_round_trip, round_trip, run
from tests.bridges.tiers import NEWEST

MODELS = [(family, tied) for family in ("llama", "qwen2", "qwen3") for tied in (False, True)] + [("qwen3_moe", False)]


@pytest.mark.parametrize(("family", "tied"), MODELS)
def test_one_rank(checkpoint, family, tied):
    saved = checkpoint(family, tied)
    assert_round_trip(saved, run(round_trip, saved, ranks=1))


@pytest.mark.parametrize(
    ("family", "tied"), [model if model[0] == "qwen3_moe" else pytest.param(*model, marks=NEWEST) for model in MODELS]
)
@pytest.mark.parametrize("split", ["tp", "pp"])
def test_two_ranks(checkpoint, family, tied, split):
    saved = checkpoint(family, tied)
    assert_round_trip(saved, run(round_trip, saved, ranks=2, **{split: 2}))


@pytest.mark.parametrize("layout", [{"ep": 2}, {"ep": 2, "tp": 2, "etp": 1}], ids=["alone", "across-tp"])
def test_expert_parallelism(checkpoint, layout):
    saved = checkpoint("qwen3_moe")
    assert_round_trip(saved, run(round_trip, saved, ranks=2, **layout))


def test_virtual_pipeline(checkpoint):
    saved = checkpoint("qwen3", num_hidden_layers=4)
    assert_round_trip(saved, run(round_trip, saved, ranks=2, pp=2, vp=2))
