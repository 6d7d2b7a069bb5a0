"""examples/ppo.py on TransformerEngine's layers, in bf16."""

import pytest

from tests.bridges.drivers import BRIDGE
from tests.bridges.test_example import assert_rises, ppo, save_policy

OPTIONS = ("--steps=10", "--batch=32", "--lr=1e-2", "--epochs=2", "--bf16")
GAP = 0.25  # the largest of 256 log-probabilities in bf16; a wrong position or weight gives more than 1


@pytest.fixture(autouse=True)
def _compile_less(monkeypatch):
    """Every step has new shapes, and torch.compile and cuDNN would take seconds over each."""
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    monkeypatch.setenv("TORCH_CUDNN_SDPA_DEPRIORITIZED", "1")


def train(folder, family, *options, processes=1):
    launcher = ("-m", "tests.gpu.one_card")
    gaps, rewards = ppo(
        "--model", save_policy(folder, family), *OPTIONS, *options, processes=processes, launcher=launcher
    )
    print(f"gap {gaps[0]:.1e} at first and {max(gaps):.1e} at most, reward {rewards[0]} to {rewards[-1]}")
    assert max(gaps) < GAP
    assert_rises(rewards)


def test_text(tmp_path):
    train(tmp_path, "qwen3")


if BRIDGE == "megatron-bridge":

    @pytest.mark.core(">=0.17")  # megatron-bridge 0.3 has no context parallelism for it
    def test_qwen3_vl_with_images_under_context_parallelism(tmp_path):
        train(tmp_path, "qwen3_vl", "--cp=2", processes=2)
