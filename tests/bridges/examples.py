"""Calls for the contract test."""

import functools
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.bridges import checkpoints, families
from tests.bridges.drivers import Driver, export, forward
from tests.support.examples import example


@functools.cache
def _saved(family):
    folder = tempfile.TemporaryDirectory()
    with torch.random.fork_rng(devices=[]):
        return folder, checkpoints.save(folder.name, family, tied=True)


@example("megatron-bridge-qwen3-vl-vision-output", "qwen3_vl", core="==0.16.*")
@example(
    "cpu-device mbridge-strict-loading mbridge-tied-embeddings mbridge-local-layers mbridge-llama-rope-scaling"
    " mbridge-shared-expert-gate mbridge-rope-theta mbridge-router-normalization mbridge-ignored-config"
    " megatron-bridge-strict-loading megatron-bridge-load-arguments megatron-bridge-local-layers"
    " megatron-bridge-tied-critic megatron-bridge-rope-theta megatron-bridge-head-dim"
    " megatron-bridge-router-normalization megatron-bridge-ignored-config"
    " mbridge-shards mbridge-padded-vocabulary mbridge-detached-export mbridge-critic-folders mbridge-strict-saving"
    " megatron-bridge-padded-vocabulary megatron-bridge-detached-export megatron-bridge-critic-folders"
    " megatron-bridge-strict-saving megatron-bridge-save-without-modelopt megatron-bridge-tied-stages"
    " megatron-bridge-dense-layers megatron-bridge-rope-override"
    " mbridge-quantized-weights megatron-bridge-quantized-weights",
    "llama",
)
def logits_and_export(family):
    _, saved = _saved(family)
    driver = Driver(saved.path)
    chunks = driver.build()
    with tempfile.TemporaryDirectory() as folder:
        driver.save(chunks, Path(folder))
        files = sorted(path.name for path in Path(folder).iterdir())
    return forward(chunks, saved.inputs), export(driver, chunks), files


@example("megatron-bridge-lora", core="<0.18")
def merged_adapters():
    from megatron.bridge.peft.lora import LoRA, LoRAMerge

    chunks = LoRA(dim=4)(Driver(_saved("llama")[1].path).build(), training=True)
    for parameter in chunks[0].parameters():
        if parameter.requires_grad:
            parameter.data.fill_(0.5)
    return list(LoRAMerge()(chunks, training=False)[0].parameters())


@example("mbridge-families mbridge-prediction-layers")
def names_of_deepseek():
    from mbridge.models.deepseek_v3 import DeepseekV3Bridge

    bridge = object.__new__(DeepseekV3Bridge)
    bridge.config = SimpleNamespace(num_layers=2, mtp_num_layers=1)
    names = bridge._get_safetensor_io(_saved("llama")[1].path).load_hf_weight_names()
    return names, bridge._convert_mtp_param("mtp.layers.0.enorm.weight")


@example("megatron-bridge-qwen3-vl-local-layers")
def attention_of_qwen3_vl():
    from megatron.bridge.models.qwen_vl import qwen3_vl_provider

    spec = qwen3_vl_provider.get_gpt_layer_with_transformer_engine_spec(qk_layernorm=True)
    return spec.submodules.self_attention.submodules.core_attention.__name__


@example("mbridge-vision-models")
def names_of_qwen2_5_vl():
    from mbridge.models.qwen2_5_vl import Qwen2_5VLBridge

    return object.__new__(Qwen2_5VLBridge)._weight_name_mapping_mcore_to_hf("language_model.output_layer.weight")


@example("megatron-bridge-audio-sequence-parallel")
def logits_of_qwen2_audio():
    with tempfile.TemporaryDirectory() as folder:
        path = families.save(folder, "Qwen2AudioForConditionalGeneration")
        chunks = Driver(path, position_embedding_type="rope").build()  # megatron-bridge 0.4 forgets that
    return forward(chunks, {"input_ids": torch.arange(8)[None]})
