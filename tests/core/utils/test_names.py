"""Every import works on every release, and fails unpatched wherever the table says that the name is missing."""

import importlib

import pytest

from mcompat.errors import UnsupportedError
from mcompat.versions import matches
from tests.support.processes import patched, stock

MTP, MOE, SAVING = "transformer.multi_token_prediction", "transformer.moe.moe_utils", "dist_checkpointing.strategies"

# Each name, and the ranges in which Megatron lacks it.
WORKING = {
    "utils:unwrap_model": ["<0.14"],
    "utils:get_tensor_model_parallel_group_if_none": ["<0.13"],
    "utils:get_pg_size": ["<0.13"],
    "utils:get_pg_src_rank": ["<0.16"],
    "utils:nvtx_range_push": ["<0.13"],
    "utils:deprecate_inference_params": ["<0.12"],
    "utils:WrappedTensor": ["<0.12"],
    "config:set_experimental_flag": ["<0.13"],
    "enums:Fp8Recipe": ["<0.12"],
    "fp8_utils:correct_amax_history_if_needed": ["<0.12"],
    "activations:squared_relu": ["<0.14"],
    "typed_torch:apply_module": ["<0.16"],
    "msc_utils:open_file": ["<0.13", ">=0.19"],
    "parallel_state:is_inside_encoder": [">=0.14"],
    "pipeline_parallel.utils:is_vp_first_stage": ["<0.14"],
    "pipeline_parallel.schedules:get_schedule_table": ["<0.12"],
    "distributed:FullyShardedDataParallel": ["<0.14"],
    "distributed.fsdp:FullyShardedDataParallel": ["<0.14", ">=0.21"],
    "models.gpt.gpt_layer_specs:get_gpt_mtp_block_spec": ["<0.12"],
    "transformer.enums:LayerType": ["<0.13"],
    "transformer.utils:is_layer_window_attention": ["<0.15"],
    "transformer.transformer_block:get_transformer_layer_offset": ["<0.12"],
    "transformer.multi_latent_attention:gather_from_sequence_parallel_region": ["<0.12"],
    "datasets.megatron_tokenizer:MegatronTokenizer": [">=0.15"],
    "datasets.megatron_tokenizer:MegatronLegacyTokenizer": ["<0.15", ">=0.17"],
    f"{MTP}:roll_tensor": ["<0.12"],
    f"{MTP}:MTPLossLoggingHelper": ["<0.12"],
    f"{MOE}:get_moe_layer_wise_logging_tracker": ["<0.13"],
    f"{MOE}:get_tokens_per_expert_and_token_count": ["<0.16"],
    f"{SAVING}.base:async_calls": [">=0.17"],
    f"{SAVING}.async_utils:_disable_gc": ["<0.12", ">=0.20"],
    f"{SAVING}.filesystem_async:_process_memory": [">=0.20"],
    # 0.21 forwards these by itself.
    "fusions.fused_layer_norm:FusedLayerNorm": [],
    "fusions.fused_cross_entropy:calculate_logits_max": [],
    "transformer.torch_norm:WrappedTorchNorm": [],
    "tensor_parallel.cross_entropy:vocab_parallel_cross_entropy": [],
}
STAND_INS = {
    f"{MTP}:MultiTokenPredictionLayer": "<0.12",
    f"{MTP}:MTPLossAutoScaler": "<0.12",
    f"{MOE}:RouterGatingLinearFunction": "<0.13",
    "distributed.fsdp:FullyShardedDataParallel": "<0.12",
    "models.common.embeddings.rotary_pos_embedding:MultimodalRotaryEmbedding": "<0.12",
    "optimizer.cpu_offloading.hybrid_optimizer:HybridDeviceOptimizer": "<0.12",
    "post_training.modelopt.layers:Linear": "<0.12",
    "extensions.transformer_engine_spec_provider:TESpecProvider": "<0.13",
    "transformer.pipeline_parallel_layer_layout:PipelineParallelLayerLayout": "<0.13",
    "models.common.model_chunk_schedule_plan:TransformerModelChunkSchedulePlan": "<0.14",
    "datasets.megatron_tokenizer:MegatronLegacyTokenizer": ">=0.17",
}
# Frameworks try these imports to learn whether a feature is there.
PROBED = {
    "pipeline_parallel.utils:unwrap_model": "",
    "optimizer.layer_wise_optimizer:LayerWiseDistributedOptimizer": "<0.16",
    f"{MTP}:process_mtp_loss": "<0.17",
    f"{MOE}:apply_router_token_dropping": "<0.14",
    f"{SAVING}.filesystem_async:FileSystemWriterAsync": ">=0.20",
}


def here(table):
    return [name for name, range_ in table.items() if matches(range_)]


def load(name):
    module, _, attribute = name.partition(":")
    return getattr(importlib.import_module(f"megatron.core.{module}"), attribute)


def missing(names):
    def is_missing(name):
        try:
            load(name)
        except (ImportError, AttributeError):
            return True
        return False

    return list(filter(is_missing, names))


def test_stock_lacks_them():
    lacking = [name for name, ranges in WORKING.items() if any(map(matches, ranges))]
    assert stock(missing, [*WORKING, *here(STAND_INS)]) == [*lacking, *here(STAND_INS)]


def test_only_probed_names_stay_absent():
    assert patched(missing, [*WORKING, *here(STAND_INS), *here(PROBED)]) == here(PROBED)


def use_stand_ins():
    for name in here(STAND_INS):
        assert not isinstance(object(), load(name))
        with pytest.raises(UnsupportedError, match=name.partition(":")[2] + " is not supported on megatron-core"):
            type("Subclass", (load(name),), {})(1, config=None)


@pytest.mark.parametrize("range_", [pytest.param(r, marks=pytest.mark.core(r)) for r in ("<0.14", ">=0.17")])
def test_stand_ins_refuse_use(range_):
    patched(use_stand_ins)


def static_engine():
    return load("inference.engines:StaticInferenceEngine") is load("inference.engines.mcore_engine:MCoreEngine")


@pytest.mark.core("<0.12")
def test_the_static_engine():
    with pytest.raises(AttributeError, match="StaticInferenceEngine"):
        stock(static_engine)
    assert patched(static_engine)


def old_layers_module():
    return load("transformer.custom_layers.transformer_engine:TENorm") is load("extensions.transformer_engine:TENorm")


@pytest.mark.core(">=0.17")
def test_the_old_layers_module():
    with pytest.raises(ModuleNotFoundError):
        stock(old_layers_module)
    assert patched(old_layers_module)
