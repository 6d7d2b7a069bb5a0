"""Megatron's own engines, on a model that the bridge loaded, against transformers."""

import pytest
import transformers

from tests.bridges.drivers import Driver, run, start
from tests.bridges.tiers import EACH_BRIDGE
from tests.support import generation

pytestmark = EACH_BRIDGE


def replies(path, engine):
    start()
    [model] = Driver(path).build()
    if engine == "dynamic":
        return generation.dynamic_replies(model)
    return generation.generate(generation.static_engine(model, engine))


@pytest.fixture(scope="module")
def path(checkpoint):
    return checkpoint("qwen3", tied=True).path


@pytest.fixture(scope="module")
def expected(path):
    model = transformers.AutoModelForCausalLM.from_pretrained(path)
    return generation.greedy(lambda tokens: model(tokens).logits)


@pytest.mark.parametrize("style", ["old", "new"])
def test_the_static_engine(style, path, expected):
    generation.assert_same(run(replies, path, style), expected)


@pytest.mark.core(">=0.12")
def test_the_dynamic_engine(path, expected):
    generation.assert_same_as_dynamic(run(replies, path, "dynamic"), expected)
