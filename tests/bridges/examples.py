"""Calls for the contract test."""

import functools
import tempfile

import torch

from tests.bridges import checkpoints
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
    " megatron-bridge-router-normalization megatron-bridge-ignored-config",
    "llama",
)
def logits_and_export(family):
    _, saved = _saved(family)
    driver = Driver(saved.path)
    chunks = driver.build()
    return forward(chunks, saved.inputs), export(driver, chunks)


@example("megatron-bridge-qwen3-vl-local-layers")
def attention_of_qwen3_vl():
    from megatron.bridge.models.qwen_vl import qwen3_vl_provider

    spec = qwen3_vl_provider.get_gpt_layer_with_transformer_engine_spec(qk_layernorm=True)
    return spec.submodules.self_attention.submodules.core_attention.__name__
