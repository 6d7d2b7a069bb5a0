"""The model's own rope_theta, which is not the default in any test checkpoint, under transformers 4 and 5."""

import json
import shutil

import pytest
import transformers

from mcompat.versions import matches
from tests.bridges.checkpoints import THETA
from tests.bridges.drivers import (
    BRIDGE,
    Driver,
    distance,
    error_of,
    forward,
    logits,
    run,
    run_without,
    start,
    with_warnings,
)
from tests.bridges.tiers import EACH_BRIDGE

pytestmark = EACH_BRIDGE

PATCH = f"{BRIDGE}-rope-theta"


def hf_config_of(driver):
    return driver.bridge.hf_config if BRIDGE == "mbridge" else driver.bridge.hf_pretrained.config


def edited(checkpoint, **attributes):
    """The logits' distance, and whether building the model changed the config."""
    start()
    driver = Driver(checkpoint.path)
    config = hf_config_of(driver)
    vars(config).update(attributes)
    before = dict(vars(config))
    return distance(checkpoint, forward(driver.build(), checkpoint.inputs)), vars(config) != before


AFFECTED = BRIDGE == "mbridge" or matches("<0.4", BRIDGE)

if AFFECTED and int(transformers.__version__[0]) >= 5:

    def test_symptom(checkpoint):
        saved = checkpoint("qwen3")
        if matches("==0.3.*", "megatron-bridge"):
            assert distance(saved, run_without(PATCH, logits, saved)) > 0.01
        else:
            with pytest.raises(AttributeError, match="rope_theta"):
                run_without(PATCH, logits, saved)

    def test_the_config_is_left_as_it_was(checkpoint):
        apart, changed = run(edited, checkpoint("qwen3"))
        assert apart < 1e-4
        assert not changed

    def test_the_users_own_value_wins(checkpoint):
        assert run(edited, checkpoint("qwen3"), rope_theta=10.0)[0] > 0.01

    def test_a_value_for_each_layer_type_is_refused(checkpoint):
        each = {"full_attention": {"rope_theta": 1e6}, "sliding_attention": {"rope_theta": 1e4}}
        error = run(error_of, edited, checkpoint("qwen3"), rope_parameters=each)
        assert error.startswith("UnsupportedError: rope_parameters for each layer type")

elif AFFECTED:

    def test_a_config_that_transformers_5_wrote(checkpoint, tmp_path):
        saved = checkpoint("qwen3")
        file = shutil.copytree(saved.path, tmp_path / "new") / "config.json"
        config = json.loads(file.read_text())
        config["rope_parameters"] = {"rope_type": "default", "rope_theta": config.pop("rope_theta")}
        file.write_text(json.dumps(config))
        saved = saved._replace(path=str(file.parent))
        assert distance(saved, run_without(PATCH, logits, saved)) > 0.01
        apart, messages = run(with_warnings, saved)
        assert apart < 1e-4
        assert any(f"rope_theta={THETA}" in message for message in messages)
