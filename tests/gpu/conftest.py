"""These tests need a GPU and TransformerEngine. Without either they fail with the reason, and never skip."""

import pytest
import torch

from mcompat.versions import installed
from tests.support.gpu import stop_ranks


def pytest_report_header():
    found = map(installed, ("megatron-core", "transformer-engine", "torch", "megatron-bridge", "mbridge"))
    return ", ".join(f"{package.name} {package.version}" for package in found if package)


@pytest.fixture(scope="session", autouse=True)
def _hardware():
    if not torch.cuda.device_count():
        pytest.exit("the GPU tests need an NVIDIA GPU, and torch finds none", 1)
    if not installed("transformer-engine"):
        pytest.exit("the GPU tests need TransformerEngine, which is not installed", 1)


@pytest.fixture(scope="module", autouse=True)
def _ranks_of_its_own():
    """A file then behaves as it does alone. An idle rank would also hold gigabytes, on the host and on the card."""
    yield
    stop_ranks()
