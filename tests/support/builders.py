"""Tiny models with multi-token prediction, and a tiny latent attention."""

from tests.support import models


def predicting_gpt(depth, **fields):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec, get_gpt_mtp_block_spec

    config = models.config(mtp_num_layers=depth, **{"mtp_loss_scaling_factor": 0.1, **fields})
    block = get_gpt_mtp_block_spec(config, get_gpt_layer_local_spec(), use_transformer_engine=False) if depth else None
    return models.gpt(config, mtp_block_spec=block)


def latent_attention(**fields):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer.spec_utils import build_module
    from megatron.core.transformer.transformer_config import MLATransformerConfig

    sizes = dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"), 8)
    config = MLATransformerConfig(num_layers=1, hidden_size=16, num_attention_heads=2, **sizes, **fields)
    spec = get_gpt_layer_local_spec(multi_latent_attention=True).submodules.self_attention
    return build_module(spec, config=config, layer_number=1)
