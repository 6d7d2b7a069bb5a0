"""These tests need a GPU and TransformerEngine. Without either they fail with the reason, and never skip."""

import pytest
import torch

from mcompat.versions import installed


def pytest_report_header():
    found = map(installed, ("megatron-core", "transformer-engine", "torch", "megatron-bridge", "mbridge"))
    return ", ".join(f"{package.name} {package.version}" for package in found if package)


@pytest.fixture(scope="session", autouse=True)
def _hardware():
    if not torch.cuda.device_count():
        pytest.exit("the GPU tests need an NVIDIA GPU, and torch finds none", 1)
    if not installed("transformer-engine"):
        pytest.exit("the GPU tests need TransformerEngine, which is not installed", 1)
