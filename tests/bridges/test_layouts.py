"""Padded vocabularies, and the other layouts in which a bridge lost its way."""

import pytest
import torch

from tests.bridges.drivers import (
    BRIDGE,
    Driver,
    assert_exported,
    assert_round_trip,
    export,
    forward,
    round_trip,
    run,
    start,
)
from tests.bridges.test_saving import weights_in
from tests.bridges.tiers import NEWEST, TWO_OF_EACH

pytestmark = TWO_OF_EACH


def padded(checkpoint, folder, **layout):
    start(**layout)
    if BRIDGE == "mbridge":
        builder, driver = Driver(checkpoint.path), Driver(checkpoint.path)  # the second has not seen the sizes
        builder.pad_vocabulary(8)
    else:
        builder = driver = Driver(checkpoint.path, should_pad_vocab=True, make_vocab_size_divisible_by=8)
    chunks = builder.build(load=False)
    driver.load(chunks)
    (builder if "lm_head.weight" in checkpoint.weights else driver).save(chunks, folder)
    assert not any(weight.requires_grad for _, weight in driver.stream(chunks))
    return forward(chunks, checkpoint.inputs), export(driver, chunks)


@pytest.mark.parametrize(("tied", "split"), [(False, "tp"), (True, "pp"), pytest.param(True, "tp", marks=NEWEST)])
def test_a_padded_vocabulary(checkpoint, tmp_path, tied, split):
    saved = checkpoint("llama", tied, vocab_size=101)
    results = run(padded, saved, tmp_path, ranks=2, **{split: 2})
    logits = results[-1][0]
    assert logits.shape[-1] > 101
    assert not logits[..., 101:].any()
    assert_round_trip(saved, [(logits[..., :101], exported) for _, exported in results])
    assert_exported(weights_in(tmp_path).items(), saved.weights)


@pytest.mark.parametrize("layout", [{"tp": 2, "etp": 1}, {"tp": 1, "etp": 2}], ids=["whole-experts", "split-experts"])
def test_experts_with_a_tensor_parallelism_of_their_own(checkpoint, layout):
    saved = checkpoint("qwen3_moe")
    assert_round_trip(saved, run(round_trip, saved, ranks=2, **layout))


@pytest.mark.parametrize("layout", [{"pp": 2, "vp": 2}, pytest.param({"pp": 4}, marks=pytest.mark.slow)], ids=str)
def test_a_tied_model_on_many_stages(checkpoint, layout):
    saved = checkpoint("llama", True, num_hidden_layers=4)
    results = run(round_trip, saved, ranks=layout["pp"], **layout)
    torch.testing.assert_close(results[-1][0], saved.logits, rtol=0, atol=1e-4)
    assert_exported(results[0][1], saved.weights)
