import torch

from tests.support import models
from tests.support.examples import example


@example("moe-router-dtype")
def router_in_double_precision():
    config = models.config(num_moe_experts=2, moe_token_dispatcher_type="alltoall", moe_router_dtype="fp64")
    return models.gpt(config).decoder.layers[0].mlp.router.gating, (torch.ones(2, 16),), {}


@example("packed-seq-params-fields")
def packed_sequences_with_a_later_field():
    from megatron.core.packed_seq_params import PackedSeqParams

    def length(boundaries):
        return PackedSeqParams(cu_seqlens_q=boundaries, local_cp_size=None, tp_cp_group=None).cu_seqlens_q[-1]

    return length, (torch.tensor([0, 3]),), {}


@example("expert-bias-padding-mask")
def tokens_counted_without_padding():
    fields = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
    config = models.config(num_moe_experts=2, moe_token_dispatcher_type="alltoall", **fields)
    router = models.gpt(config).decoder.layers[0].mlp.router

    def count(routes, padding):
        with torch.enable_grad():
            router._apply_expert_bias(routes, padding_mask=padding)
        return router.local_tokens_per_expert.clone()

    return count, (torch.ones(3, 2, dtype=torch.bool), torch.tensor([True, False, False])), {}


@example("uneven-pipeline-stages")
def offset_of_an_uneven_stage():
    from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

    split = {"num_layers_in_first_pipeline_stage": 2, "num_layers_in_last_pipeline_stage": 1}
    return get_transformer_layer_offset, (models.config(num_layers=3, pipeline_model_parallel_size=2, **split),), {}
