"""The bridges on Megatron's own layers."""

import importlib.util
import os
import sys

import pytest
import torch

import mcompat
from tests.bridges.checkpoints import LENGTH
from tests.bridges.drivers import BRIDGE, Driver, distance, error_of, forward, logits, run, run_without, start


def test_symptom(checkpoint):
    with pytest.raises(
        Exception,
        match=r"TESpecProvider|name 'TE\w+' is not defined|NoneType|[Tt]ransformer.?[Ee]ngine|FusedLayerNorm",
    ):
        run_without(f"{BRIDGE}-local-layers,torch-backend", logits, checkpoint("qwen3"))


def sightings():
    from megatron.core.tensor_parallel import random

    packages = ("transformer_engine", "apex", "modelopt")
    seen = [name for name in packages if name in sys.modules or importlib.util.find_spec(name)]
    return seen, random.HAVE_TE


def test_megatron_still_finds_the_packages_absent():
    assert run(sightings) == ([], False)


def test_fp8_is_refused(checkpoint):
    error = run(error_of, logits, checkpoint("qwen3"), fp8="hybrid")
    assert error == "UnsupportedError: fp8='hybrid' needs TransformerEngine, which is not installed."


def with_masks(checkpoint, masks):
    start()
    chunks = Driver(checkpoint.path).build()
    return [forward(chunks, {**checkpoint.inputs, "attention_mask": mask}) for mask in masks]


def test_attention_stays_causal_under_any_mask(checkpoint):
    saved = checkpoint("qwen3")
    future = torch.ones(2, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
    padding = [torch.ones(2, LENGTH, dtype=torch.long), torch.zeros(2, 1, 1, LENGTH, dtype=torch.bool)]
    narrower = future.clone()
    narrower[:, :, 1:, 0] = True
    *same, different = run(with_masks, saved, [*padding, future, ~future, torch.ones_like(future), narrower])
    assert max(distance(saved, output) for output in same) < 1e-4
    assert distance(saved, different) > 0.01


def gradient_norm(checkpoint, tp):
    from tests.support import training

    start(tp=tp)
    ddp, optimizer = training.wrap(Driver(checkpoint.path).build()[0])
    ddp.zero_grad_buffer()
    tokens = checkpoint.inputs["input_ids"]
    ddp(tokens, None, None, labels=tokens.roll(-1, 1)).mean().backward()
    ddp.config.finalize_model_grads_func([ddp])
    return float(optimizer.step()[1])


def test_the_gradient_norm_counts_every_shard(checkpoint):
    saved = checkpoint("llama")
    assert run(gradient_norm, saved, 2, ranks=2) == pytest.approx([run(gradient_norm, saved, 1)] * 2, rel=1e-4)


def states_with_te(folder):
    if BRIDGE == "megatron-bridge":
        __import__("megatron.bridge.peft.utils")  # 0.2 has not yet, and the patch would be pending
    sys.path.append(folder)
    mcompat.revert()
    del os.environ["MCOMPAT_DEVICE"]  # which would hide it
    return {status.id: status.state for status in mcompat.apply(only=[f"{BRIDGE}-local-layers"])}


def test_nothing_applies_where_te_is_installed(tmp_path):
    (tmp_path / "transformer_engine.py").touch()
    assert run(states_with_te, str(tmp_path))[f"{BRIDGE}-local-layers"] == "not-needed"
