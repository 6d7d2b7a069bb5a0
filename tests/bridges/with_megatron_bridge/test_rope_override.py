"""A `rope_scaling` that is given to the bridge leaves the model's base as it is."""

import json

from tests.bridges.drivers import Driver, distance, forward, run, start

LINEAR = {"rope_type": "linear", "factor": 2.0}


def overridden(checkpoint):
    from megatron.bridge import AutoBridge

    start()
    driver = Driver(checkpoint.path)
    driver.bridge = AutoBridge.from_hf_pretrained(checkpoint.path, rope_scaling=dict(LINEAR))
    return forward(driver.build(), checkpoint.inputs)


def test_the_argument_equals_the_same_value_in_the_file(checkpoint):
    assert distance(checkpoint("qwen3", rope_scaling=json.dumps(LINEAR)), run(overridden, checkpoint("qwen3"))) < 1e-4
