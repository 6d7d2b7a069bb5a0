"""The model families whose checkpoints have keys of their own. Each builder takes config fields."""

import torch

from tests.support import models


def _from_layer_spec(config, te, **arguments):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec as te_spec

    spec = te_spec(config.num_moe_experts, config.moe_grouped_gemm) if te else None
    return models.gpt(config, spec, **arguments)


def llama(fields, tied, te):
    return _from_layer_spec(models.config(**fields), te, share_embeddings_and_output_weights=tied)


def gpt2(fields, tied, te):
    """Biases, learned positions and an ungated MLP."""
    fields = {**fields, "add_bias_linear": True, "gated_linear_unit": False}
    fields["activation_func"] = torch.nn.functional.gelu
    arguments = {"position_embedding_type": "learned_absolute", "share_embeddings_and_output_weights": tied}
    return _from_layer_spec(models.config(**fields), te, **arguments)


def _from_block_spec(config, tied, te):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

    spec = get_gpt_decoder_block_spec(config, use_transformer_engine=te, normalization="RMSNorm")
    return models.gpt(config, spec, share_embeddings_and_output_weights=tied)


def qwen(fields, tied, te):
    """Grouped queries, with a bias and norms of their own."""
    attention = {"num_query_groups": 2, "qk_layernorm": True, "add_qkv_bias": True}
    return _from_block_spec(models.config(normalization="RMSNorm", **attention, **fields), tied, te)


def deepseek(fields, tied, te):
    """Latent attention; a dense layer, and then experts with a shared one and a routing bias."""
    from megatron.core.transformer.transformer_config import MLATransformerConfig

    sizes = dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"), 8)
    config = models.config(
        MLATransformerConfig,
        **sizes,
        **fields,
        qk_layernorm=True,
        mscale=1.0,
        mscale_all_dim=1.0,
        moe_layer_freq=[0, 1],
        moe_shared_expert_intermediate_size=24,
        moe_router_score_function="sigmoid",
        moe_router_enable_expert_bias=True,
    )
    return _from_block_spec(config, tied, te)


BUILDERS = {builder.__name__: builder for builder in (llama, gpt2, qwen, deepseek)}
