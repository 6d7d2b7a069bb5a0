"""The model families whose checkpoints have keys of their own. Each builder takes config fields."""

import torch

from tests.support import models


def llama(fields, tied):
    return models.gpt(models.config(**fields), share_embeddings_and_output_weights=tied)


def gpt2(fields, tied):
    """Biases, learned positions and an ungated MLP."""
    fields = {**fields, "add_bias_linear": True, "gated_linear_unit": False}
    fields["activation_func"] = torch.nn.functional.gelu
    arguments = {"position_embedding_type": "learned_absolute", "share_embeddings_and_output_weights": tied}
    return models.gpt(models.config(**fields), **arguments)


def _from_block_spec(config, tied):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

    spec = get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization="RMSNorm")
    return models.gpt(config, spec, share_embeddings_and_output_weights=tied)


def qwen(fields, tied):
    """Grouped queries, with a bias and norms of their own."""
    attention = {"num_query_groups": 2, "qk_layernorm": True, "add_qkv_bias": True}
    return _from_block_spec(models.config(normalization="RMSNorm", **attention, **fields), tied)


def deepseek(fields, tied):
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
        moe_grouped_gemm=False,
    )
    return _from_block_spec(config, tied)


BUILDERS = {builder.__name__: builder for builder in (llama, gpt2, qwen, deepseek)}
