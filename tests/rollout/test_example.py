"""examples/ppo.py with each real engine."""

import pytest

from tests.bridges.test_example import assert_rises, ppo, save_policy


@pytest.mark.parametrize(
    ("engine", "bridge", "family", "tied", "tp"),
    [
        ("vllm", "mbridge", "llama", True, 1),
        ("vllm", "megatron-bridge", "qwen3_moe", False, 2),
        ("sglang", "megatron-bridge", "qwen3", False, 1),
        ("sglang", "mbridge", "qwen3_moe", True, 2),
    ],
)
def test_the_reward_rises(tmp_path, engine, bridge, family, tied, tp):
    options = ("--model", save_policy(tmp_path, family, tied, head_dim=32), "--steps=16", "--batch=32", "--lr=1e-2")
    gaps, rewards = ppo(*options, "--epochs=2", f"--engine={engine}", f"--tp={tp}", processes=tp, bridge=bridge)
    print(f"gap {max(gaps):.1e}, reward {rewards[0]} to {rewards[-1]}")
    assert max(gaps) < 1e-4
    assert_rises(rewards)
