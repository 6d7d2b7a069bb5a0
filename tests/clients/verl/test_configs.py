"""verl's conversion of a Hugging Face config to Megatron's, for each text architecture that it knows."""

import pytest
import torch

from tests.clients import installed, reference
from tests.clients.verl import machine
from tests.support import models

DENSE = {"num_layers": 4, "hidden_size": 32, "ffn_hidden_size": 48, "num_query_groups": 2, "layernorm_epsilon": 1e-6}
EXPERTS = {**DENSE, "num_moe_experts": 4, "moe_router_topk": 2}
YARN = {"rotary_scaling_factor": 4.0, "original_max_position_embeddings": 16}
LATENT = {"q_lora_rank": 24, "kv_lora_rank": 16, **YARN}
EXPECTED = {
    "Llama": {**DENSE, "kv_channels": 8, "add_qkv_bias": False},
    "Qwen2": {**DENSE, "kv_channels": 8, "add_qkv_bias": True},
    "Qwen3": {**DENSE, "kv_channels": 16, "qk_layernorm": True},
    "Mixtral": {**EXPERTS, "moe_ffn_hidden_size": 48},
    "Qwen2Moe": {**EXPERTS, "moe_ffn_hidden_size": 24, "moe_shared_expert_intermediate_size": 40},
    "Qwen3Moe": {**EXPERTS, "moe_ffn_hidden_size": 24, "qk_layernorm": True},
    "DeepseekV3": {
        **EXPERTS,
        "num_query_groups": 4,
        "moe_layer_freq": [0, 0, 1, 1],
        **LATENT,
    },
}


def convert(version, folder):
    machine.start(version, folder)
    from verl.models.mcore import hf_to_mcore_config

    models.initialize()
    converted = {}
    for name, fields in EXPECTED.items():
        config = hf_to_mcore_config(reference.config(name), torch.bfloat16, apply_rope_fusion=False)
        converted[name] = {field: getattr(config, field) for field in fields}
    return converted


@pytest.mark.parametrize("version", installed.releases("verl"))
def test_the_sizes_reach_megatron(version, tmp_path):
    converted = machine.run(convert, version, tmp_path, distributed=True)
    if version == "0.5.0":
        # It drops every key that the plain TransformerConfig lacks, so latent attention keeps Megatron's defaults.
        assert converted["DeepseekV3"]["q_lora_rank"] == 512
        converted["DeepseekV3"].update(LATENT)
    if version == "0.9.1":
        # It looks for `rope_scaling` among the keys, which transformers 5 renamed, and so converts no YaRN settings.
        assert converted["DeepseekV3"]["rotary_scaling_factor"] == 1
        converted["DeepseekV3"].update(YARN)
    assert converted == EXPECTED
