"""examples/ppo.py, started by torchrun as a user would."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.bridges import checkpoints
from tests.bridges.drivers import BRIDGE
from tests.bridges.tiers import ONCE

pytestmark = ONCE

EXAMPLE = Path(__file__).parents[2] / "examples" / "ppo.py"


def save_policy(path, family, tied=True, **config):
    """A tiny random model, a third of whose words earn the reward."""
    checkpoints.save(path, family, tied, **config)
    words = ["<stop>", "<unknown>", *(f"{'eao'[i % 3]}{i}" for i in range(checkpoints.VOCABULARY - 2))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<stop>").save_pretrained(path)
    return str(path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_policy(tmp_path_factory.mktemp("policy"), "llama")


def ppo(*options, processes=1, launcher=(), bridge=BRIDGE):
    """Each step's log-probability gap and reward."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, f"--nproc-per-node={processes}", *launcher, EXAMPLE, "--bridge", bridge, *options]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    rows = re.findall(r"log-prob gap (\S+) +reward (\S+)", result.stdout)
    return [float(gap) for gap, _ in rows], [float(reward) for _, reward in rows]


def assert_rises(rewards):
    assert sum(rewards[-3:]) / 3 > sum(rewards[:3]) / 3 + 0.15


def test_the_reward_rises_and_the_rollout_keeps_up(folder):
    gaps, rewards = ppo("--model", folder, "--steps=20", "--batch=32", "--lr=1e-2", "--epochs=2")
    assert len(gaps) == 20
    assert max(gaps) < 1e-4
    assert_rises(rewards)


@pytest.mark.slow
def test_two_processes_in_bf16(folder):
    assert_rises(ppo("--model", folder, "--steps=20", "--lr=1e-2", "--bf16", processes=2)[1])


@pytest.mark.slow
def test_context_parallelism(folder):
    gaps, rewards = ppo("--model", folder, "--steps=20", "--batch=32", "--lr=1e-2", "--cp=2", processes=2)
    assert max(gaps) < 1e-4
    assert_rises(rewards)


if BRIDGE == "megatron-bridge":

    @pytest.mark.slow
    @pytest.mark.core(">=0.17")  # megatron-bridge 0.3 has no context parallelism for it
    @pytest.mark.parametrize("backend", ["", "torch"], ids=["local", "backend"])
    def test_qwen3_vl_with_images_under_context_parallelism(tmp_path, monkeypatch, backend):
        monkeypatch.setenv("MCOMPAT_BACKEND", backend)
        options = ("--steps=10", "--batch=32", "--lr=1e-2", "--epochs=2", "--cp=2")
        gaps, rewards = ppo("--model", save_policy(tmp_path, "qwen3_vl"), *options, processes=2)
        assert max(gaps) < 1e-4
        assert_rises(rewards)


@pytest.mark.slow
def test_experts_under_tensor_parallelism(tmp_path):
    options = ("--model", save_policy(tmp_path, "qwen3_moe", tied=False), "--steps=20", "--batch=32", "--lr=1e-2")
    gaps, rewards = ppo(*options, "--tp=2", processes=2)
    assert max(gaps) < 1e-4
    assert_rises(rewards)


def test_it_is_short_and_has_no_version_branch():
    text = EXAMPLE.read_text()
    assert len(text.splitlines()) < 200
    assert "version" not in text
