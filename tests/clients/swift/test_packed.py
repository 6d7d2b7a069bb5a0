"""mcore-bridge's own model on the torch backend. Its rotary table has a row for each of a rank's tokens."""

import pytest
import torch
import transformers

from tests.bridges import checkpoints
from tests.clients.swift.test_patches import their_patches
from tests.core.attention import batches
from tests.support import models
from tests.support.processes import patched

pytestmark = pytest.mark.core(">=0.16")


def packed_row(rows):
    return torch.cat([batches.share(row, 0) for row in rows])[None]


def error(saved, ranks, fusion):
    their_patches()
    from mcore_bridge import ModelConfig, get_mcore_model, hf_to_mcore_config

    models.initialize(context_parallel_size=ranks)
    fields = hf_to_mcore_config(transformers.AutoConfig.from_pretrained(saved.path))
    config = ModelConfig(params_dtype=torch.float32, context_parallel_size=ranks, apply_rope_fusion=fusion, **fields)
    chunks = get_mcore_model(config)
    config.bridge.load_weights(chunks, saved.path)
    rows = saved.inputs["input_ids"]
    positions = packed_row(torch.arange(checkpoints.LENGTH).expand_as(rows))
    logits = chunks[0].eval()(packed_row(rows), positions, packed_seq_params=batches.params([*map(len, rows)]))
    return (logits[..., : checkpoints.VOCABULARY] - packed_row(saved.logits)).abs().max().item()


@pytest.mark.parametrize("fusion", [False, True], ids=["plain", "fused"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_packed_batch_gives_transformers_logits(tmp_path, ranks, fusion):
    assert max(patched(error, checkpoints.save(tmp_path, "qwen3"), ranks, fusion, ranks=ranks)) < 1e-4
