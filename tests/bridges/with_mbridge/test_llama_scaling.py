import json

import pytest

from tests.bridges.checkpoints import LLAMA3
from tests.bridges.drivers import distance, error_of, logits, run, run_without
from tests.bridges.tiers import EACH_BRIDGE

pytestmark = EACH_BRIDGE


def llama(checkpoint, scaling):
    return checkpoint("llama", rope_scaling=json.dumps(scaling), rope_theta=5e5, max_position_embeddings=65536)


@pytest.mark.parametrize("scaling", [LLAMA3, {"rope_type": "linear", "factor": 2.0}], ids=["llama3", "linear"])
def test_scaling(checkpoint, scaling):
    saved = llama(checkpoint, scaling)
    assert distance(saved, run(logits, saved)) < 1e-4


def test_symptom(checkpoint):
    saved = llama(checkpoint, LLAMA3)
    assert distance(saved, run_without("mbridge-llama-rope-scaling", logits, saved)) > 0.1


def test_other_constants_are_refused(checkpoint):
    error = run(error_of, logits, llama(checkpoint, {**LLAMA3, "high_freq_factor": 8.0}))
    assert error.startswith("UnsupportedError")
    assert "high_freq_factor=4.0" in error
