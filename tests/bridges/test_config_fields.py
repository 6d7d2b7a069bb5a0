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


def test_yarn_is_either_right_or_warned_about(checkpoint):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    yarn.update(beta_fast=32.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=0.0, truncate=True)
    apart, messages = run(with_warnings, checkpoint("qwen3", rope_scaling=json.dumps(yarn)))
    assert any("ignores rope_scaling" in message for message in messages) == (apart > 1e-4)
