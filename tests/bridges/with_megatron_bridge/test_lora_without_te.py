import os

import pytest
import torch

import mcompat
from tests.bridges.drivers import run
from tests.bridges.with_megatron_bridge.test_backend import with_lora
from tests.support.processes import fresh


def on_megatrons_mocks(checkpoint):
    os.environ["MCOMPAT_DEVICE"] = "cpu"
    mcompat.apply(skip="torch-backend")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    return with_lora(checkpoint, 1)


@pytest.mark.ci("0.18")
def test_lora_adapts_local_layers_with_or_without_the_backend(checkpoint):
    saved = checkpoint("qwen3")
    adapted, plain = fresh(on_megatrons_mocks, saved)
    assert (adapted - plain).abs().max() > 0.01
    torch.testing.assert_close(adapted, run(with_lora, saved, 1)[0])
