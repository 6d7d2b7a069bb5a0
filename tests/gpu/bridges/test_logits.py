"""Hugging Face weights in TransformerEngine's layers give transformers' logits and values, and come out unchanged."""

import pytest
import torch

import mcompat
from tests.bridges import checkpoints, drivers
from tests.bridges.with_megatron_bridge.test_single_families import assert_gemmas_logits, save_gemma
from tests.support.gpu import on_gpu


def moved(value, device):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), value)


def load(saved, hook=None, **layout):
    drivers.start(**layout)
    driver = drivers.Driver(saved.path)
    chunks = driver.build(hook)
    assert any(type(module).__name__ == "TEDotProductAttention" for module in chunks[0].modules())
    return driver, chunks, drivers.forward(chunks, moved(saved.inputs, "cuda"))


def round_trip(saved, **layout):
    driver, chunks, logits = load(saved, **layout)
    return moved((logits, drivers.export(driver, chunks)), "cpu")


@pytest.mark.parametrize(
    ("family", "layout"),
    [("llama", {}), ("qwen3", {}), ("qwen3", {"tp": 2}), ("qwen3_moe", {}), ("qwen3_moe", {"ep": 2})],
)
def test_logits_and_export(tmp_path, family, layout):
    saved = checkpoints.save(tmp_path, family)
    drivers.assert_round_trip(saved, on_gpu(round_trip, saved, **layout, ranks=2 if layout else 1))


def values_and_head(saved):
    _, chunks, values = load(saved, mcompat.attach_value_head)
    return moved((values, next(p for name, p in chunks[0].named_parameters() if "value_weight" in name).data), "cpu")


def test_a_critics_values(tmp_path):
    saved = checkpoints.save(tmp_path, "qwen3", tied=True)
    values, head = on_gpu(values_and_head, saved)
    torch.testing.assert_close(values, saved.hidden @ head.T, rtol=0, atol=1e-4)


def logits_with_images(path, inputs):
    from megatron.core.transformer.enums import AttnBackend

    drivers.start()
    chunks = drivers.Driver(path, attention_backend=AttnBackend.auto).build()
    return drivers.forward(chunks, moved(inputs, "cuda")).cpu()


if drivers.BRIDGE == "megatron-bridge":

    @pytest.mark.core(">=0.16")
    def test_gemmas_image_tokens_see_each_other(tmp_path):
        gemma = save_gemma(tmp_path)
        assert_gemmas_logits(on_gpu(logits_with_images, *gemma, alone=True), *gemma)
