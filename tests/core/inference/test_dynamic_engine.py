"""The dynamic engine without flash-attn, against a forward pass that has no cache."""

import pytest

from mcompat import UnsupportedError
from tests.support import generation, models
from tests.support.examples import example
from tests.support.processes import patched, stock

pytestmark = pytest.mark.core(">=0.12")

# The first reply crosses from one block of the cache into the next.
PROMPTS = [[7 * index % 29 for index in range(254)], *generation.PROMPTS]


def model(**fields):
    return models.gpt(models.config(num_query_groups=2, **fields), max_sequence_length=512).eval()


@example("dynamic-engine-without-flash-attn", generation.PROMPTS, core=">=0.12")
@generation.clearing_the_mode()
def replies(prompts=PROMPTS, fields=None, **layout):
    models.initialize(**layout)
    return generation.dynamic_replies(model(**(fields or {})), prompts, length=512)


def without_cache(**fields):
    models.initialize()
    return generation.greedy(generation.logits_of(model(**fields)), PROMPTS)


@pytest.mark.ci("0.13", "0.21")
def test_it_needs_flash_attn_as_published():
    with pytest.raises(Exception, match=r"flash.attn|tqdm|driver|Triton"):
        stock(replies)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        pytest.param({"softmax_scale": 2.0}, marks=pytest.mark.slow),
        pytest.param({"window_size": (3, 0)}, marks=[pytest.mark.slow, pytest.mark.core(">=0.15")]),
    ],
)
def test_the_tokens_and_log_probabilities(fields):
    generation.assert_same_as_dynamic(patched(replies, fields=fields), stock(without_cache, **fields))


@pytest.mark.slow
def test_tensor_parallelism():
    for results in patched(replies, ranks=2, tensor_model_parallel_size=2):
        generation.assert_same_as_dynamic(results, stock(without_cache))


def behind_the_static_engine():
    models.initialize()
    engine = generation.static_engine(model(), "new", legacy=False, buffer_size_gb=0.01)
    return engine.legacy, generation.generate(engine, return_log_probs=False)


@pytest.mark.slow
@pytest.mark.core(">=0.17")
def test_the_static_engine_can_hand_over_to_it():
    legacy, results = patched(behind_the_static_engine)
    assert not legacy
    assert [row[0] for row in results] == [row[0] for row in stock(without_cache)[1:]]


@pytest.mark.core(">=0.15")
def test_attention_sinks_are_refused():
    with pytest.raises(UnsupportedError, match="softmax_type"):
        patched(replies, fields={"softmax_type": "off-by-one"})
