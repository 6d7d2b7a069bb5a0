"""verl replaces the forward pass of latent attention and the router's `routing`, and wraps the config's constructor."""

import pytest
import torch

import mcompat
from tests.clients import orders, ppo, reference
from tests.clients.verl import machine, workers

SHARED = ("MultiLatentAttention", "MLASelfAttention", "TopKRouter", "TransformerConfig")
# transformers has no auxiliary loss for this model, and never updates the routers' bias.
PLAIN_ROUTING = {"moe_router_load_balancing_type": "none", "moe_router_bias_update_rate": 0.0}


def verls_patches():
    from verl.models.mcore import patch
    from verl.utils.megatron.router_replay_patch import apply_router_replay_patch

    patch.apply_patch()
    patch.apply_patch_mbridge()
    apply_router_replay_patch()


def train(version, folder, model_path, first):
    machine.start(version, folder)
    orders.patch_in_order(first, verls_patches, SHARED)
    # Converting the config makes verl replace the attention again.
    actor = workers.build(version, model_path, transformer={**machine.UNFUSED, **PLAIN_ROUTING})["actor"]
    assert "packed-attention" in orders.in_state("replaced")
    if first == "theirs":
        mcompat.apply()
        assert not orders.in_state("replaced")
    return workers.take_steps(actor, "actor", "DeepseekV3")


@pytest.mark.slow
@pytest.mark.core(">=0.12")  # verl's own latent attention imports what 0.11 lacks
@machine.each_verl("0.7.1")
@orders.each_order
def test_deepseek_trains_under_both_sets_of_patches(version, first, tmp_path):
    path = reference.save("DeepseekV3", tmp_path / "model")
    result = machine.run(train, version, tmp_path, path, first)
    torch.testing.assert_close(result, ppo.expected("DeepseekV3", "actor"), **ppo.FP32)
