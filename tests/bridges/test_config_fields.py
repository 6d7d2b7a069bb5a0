"""Fields of the Hugging Face config that the bridges do not read."""

import json

import pytest

from mcompat.versions import matches
from tests.bridges.drivers import BRIDGE, distance, logits, run, run_without, with_warnings
from tests.bridges.tiers import EACH_BRIDGE

pytestmark = EACH_BRIDGE

ROUTERS = [("qwen3_moe", {"norm_topk_prob": False})]
if BRIDGE == "mbridge":
    ROUTERS.append(("mixtral", {"num_local_experts": 4}))


@pytest.mark.parametrize(("family", "config"), ROUTERS)
def test_router_normalization(checkpoint, family, config):
    saved = checkpoint(family, **config)
    if not matches(">=0.6", "megatron-bridge"):
        assert distance(saved, run_without(f"{BRIDGE}-router-normalization", logits, saved)) > 0.1
    assert distance(saved, run(logits, saved)) < 1e-4


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
YARN.update(beta_fast=32.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=0.0, truncate=True)
WINDOW = {"sliding_window": 4, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("field", "family", "config"),
    [
        ("rope_scaling", "qwen3", {"rope_scaling": json.dumps(YARN)}),
        ("rope_scaling", "llama", {"rope_scaling": json.dumps({"rope_type": "linear", "factor": 2.0})}),
        ("sliding_window", "qwen2", {**WINDOW, "use_sliding_window": True}),
        ("sliding_window", "qwen2", {**WINDOW, "use_sliding_window": False}),
        ("hidden_act", "llama", {"hidden_act": "gelu"}),
    ],
)
def test_a_field_is_either_right_or_warned_about(checkpoint, field, family, config):
    apart, messages = run(with_warnings, checkpoint(family, **config))
    limit = 1e-2 if field == "hidden_act" else 1e-4  # Megatron's fused GELU is the approximation by tanh
    assert any(f"ignores {field}" in message for message in messages) == (apart > limit)
