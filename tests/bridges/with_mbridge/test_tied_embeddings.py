import pytest
import torch

from tests.bridges.drivers import Driver, distance, error_of, export, forward, round_trip, run, run_without, start
from tests.bridges.tiers import EACH_BRIDGE

pytestmark = EACH_BRIDGE

PATCH = "mbridge-tied-embeddings"


def untied_after_tied(tied, untied):
    start()
    Driver(tied.path)
    driver = Driver(untied.path)
    chunks = driver.build(load=False)
    driver.bridge.load_weights(chunks, untied.path, memory_efficient=True)
    return distance(untied, forward(chunks, untied.inputs))


def test_a_tied_model_leaves_the_next_one_alone(checkpoint):
    pair = checkpoint("qwen3", True), checkpoint("qwen3")
    assert run_without(PATCH, untied_after_tied, *pair) > 1
    assert run(untied_after_tied, *pair) < 1e-4


def test_tied_llama_on_two_stages(checkpoint):
    saved = checkpoint("llama", True)
    with pytest.raises(ValueError, match=r"lm_head\.weight"):
        run_without(PATCH, round_trip, saved, pp=2, ranks=2)
    assert distance(saved, run(round_trip, saved, pp=2, ranks=2)[-1][0]) < 1e-4


def own_value_model(checkpoint):
    from mbridge.utils.post_creation_callbacks import make_value_model

    start()
    driver = Driver(checkpoint.path)
    chunks = driver.build(make_value_model)
    head = chunks[0].output_layer
    values = chunks[0].eval()(checkpoint.inputs["input_ids"], None, None).detach()
    return values, head.weight.detach(), error_of(export, driver, chunks)


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_the_bridges_own_value_model(checkpoint, tied):
    saved = checkpoint("qwen3", tied)
    values, head, error = run(own_value_model, saved)
    torch.testing.assert_close(values, saved.hidden @ head.T, rtol=0, atol=1e-4)
    assert "under the embedding's name" in error if tied else error is None


def test_symptom_of_a_tied_value_model(checkpoint):
    with pytest.raises(ValueError, match=r"Weights set\(\) not found"):
        run_without(PATCH, own_value_model, checkpoint("qwen3", True))
