import pytest
import torch

from tests.clients import ppo, reference
from tests.clients.slime import backend
from tests.support.processes import patched


@pytest.mark.parametrize(
    "message",
    [
        pytest.param(r"No module named 'megatron\.training'", marks=pytest.mark.core("<0.17")),
        pytest.param("run config is not initialized", marks=pytest.mark.core(">=0.20,<0.21")),
        pytest.param(r"_build_tokenizer\(\) missing 1 required", marks=pytest.mark.core(">=0.21")),
    ],
)
def test_it_stops_in_megatron_training(message, tmp_path):
    with pytest.raises((AssertionError, ModuleNotFoundError, TypeError), match=message):
        patched(backend.train, reference.save("Qwen3", tmp_path), "actor")


@pytest.mark.core(">=0.17,<0.20")
@pytest.mark.parametrize("role", ppo.ROLES)
def test_two_steps_match_transformers(role, tmp_path):
    result = patched(backend.train, reference.save("Qwen3", tmp_path), role)
    if role == "critic":  # slime does not halve the squared error; clipping makes the steps the same
        result["gradient_norms"] /= 2
    torch.testing.assert_close(result, ppo.expected("Qwen3", role, ppo.BATCH), **ppo.FP32)
