import pytest
import torch

from tests.clients import ppo, reference
from tests.clients.slime import backend
from tests.support.processes import patched


@pytest.mark.core("<0.17")
def test_the_wheel_lacks_megatron_training(tmp_path):
    with pytest.raises(ModuleNotFoundError, match=r"megatron\.training"):
        patched(backend.train, reference.save("Qwen3", tmp_path), "actor")


@pytest.mark.core(">=0.17")
@pytest.mark.parametrize("role", ppo.ROLES)
def test_two_steps_match_transformers(role, tmp_path):
    result = patched(backend.train, reference.save("Qwen3", tmp_path), role)
    if role == "critic":  # slime does not halve the squared error; clipping makes the steps the same
        result["gradient_norms"] /= 2
    torch.testing.assert_close(result, ppo.expected("Qwen3", role, ppo.BATCH), **ppo.FP32)
