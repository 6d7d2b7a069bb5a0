import pytest
import torch

from mcompat import UnsupportedError
from tests.support import builders, models
from tests.support.examples import example


def _forward(**keywords):
    return models.gpt(models.config(num_layers=1)).forward, (), {**models.batch(), **keywords}


@example("forward-unused-keywords")
def every_keyword():
    """The outermost of the wrappers on `GPTModel.forward`, so this call goes through all of them."""
    mask = torch.zeros(2, models.LENGTH, dtype=torch.bool)
    return _forward(loss_mask=mask, padding_mask=mask, inference_context=None, is_spec_decode=None, mtp_input_mask=None)


@example("forward-loss-mask forward-padding-mask inference-context own-output-layer")
def logits_with_every_keyword():
    forward, _, keywords = every_keyword()
    return forward(**keywords)


@example(
    "without-apex-fusion layer-spec-keywords gated-fc1-stride spec-normalization mtp-names"
    " torch-norm-sequence-parallel group-bundle-keywords own-layer-keywords context-parallel-attention"
    " picklable-config recompute-modules recompute-helpers vp-stage-required global-virtual-rank"
)
def gradient_of_a_model_built_with_every_releases_keywords():
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    recompute = {"recompute_granularity": "selective", "recompute_modules": ["core_attn"]}
    config = models.config(num_layers=1, gated_linear_unit=True, normalization="RMSNorm", **recompute)
    spec = get_gpt_layer_local_spec(normalization="RMSNorm", qk_l2_norm=False, moe_use_legacy_grouped_gemm=False)
    model = models.gpt(config, spec, mtp_block_spec=None, pg_collection=None, vp_stage=None)
    model(**models.batch()).square().sum().backward()
    return model.output_layer.weight.grad, model.decoder.layers[0].mlp.linear_fc1.weight.partition_stride


@example("partial-specs shared-expert-gate router-keywords sequential-expert-width moe-dispatch-order")
def experts_with_a_gated_shared_one():
    shared = {"moe_shared_expert_intermediate_size": 8, "moe_shared_expert_gate": True}
    experts = {"num_moe_experts": 2, "moe_ffn_hidden_size": 8, "moe_token_dispatcher_type": "alltoall"}
    layer = models.gpt(models.config(num_layers=1, **experts, **shared)).decoder.layers[0].mlp
    hidden = torch.randn(4, 1, 16)
    return layer(hidden)[0], layer.router(hidden, padding_mask=None)[0]


@example("local-latent-attention mla-softmax-scale")
def latent_attention():
    return builders.latent_attention(mscale_all_dim=0.5)(torch.randn(4, 1, 16), None)[0]


@example("local-attention-mtp mtp-tensor-parallel-gradient mtp-without-labels mtp-without-te", core=">=0.12")
def prediction_with_and_without_labels():
    model, batch = builders.predicting_gpt(1, num_layers=1), models.batch()
    return model(**batch), model(**batch, labels=batch["input_ids"], loss_mask=torch.ones(2, models.LENGTH))


@example("initialize-arguments")
def refusal_of_features_that_no_release_has_together():
    from megatron.core import parallel_state

    with pytest.raises(UnsupportedError) as caught:
        parallel_state.initialize_model_parallel(pipeline_model_parallel_split_rank=1, dynamic_context_parallel=True)
    return str(caught.value)


@example("cpu-device")
def a_tensor_on_the_device():
    return torch.ones(2, device="cuda").cuda()


@example("distributed-optimizer-without-te")
def nothing_to_quantise():
    from megatron.core.fp8_utils import quantize_param_shard

    return quantize_param_shard, ([], [], [], None), {}
