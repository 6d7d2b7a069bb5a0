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


@example("megatron-bridge-qwen3-vl-local-layers megatron-bridge-qwen3-vl-vision-output", "qwen3_vl", core="==0.16.*")
@example(
    "mbridge-strict-loading mbridge-tied-embeddings mbridge-local-layers mbridge-llama-rope-scaling"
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
