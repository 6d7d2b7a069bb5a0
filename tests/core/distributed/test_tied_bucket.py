"""The gradient bucket before a tied embedding's."""

import pytest
import torch

from tests.support import models
from tests.support.examples import example
from tests.support.processes import patched, stock


@example("tied-embedding-bucket", 40)
def buckets(size):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    models.initialize()
    module = torch.nn.ParameterList([torch.ones(200), torch.ones(size)])
    module[0].shared_embedding = True
    ddp = DistributedDataParallel(
        models.config(), DistributedDataParallelConfig(use_distributed_optimizer=True), module
    )
    get_megatron_optimizer(OptimizerConfig(lr=0.1, use_distributed_optimizer=True), [ddp])
    (buffer,) = ddp.buffers
    return [(bucket.offset, bucket.numel_unpadded) for bucket in buffer.buckets], buffer.param_index_map[module[0]][0]


@pytest.mark.core("<0.14")  # 0.13 is unpatched, and so the source of these numbers
@pytest.mark.parametrize(("size", "counted"), [(40, 64), (64, 64), (100, 128)])
def test_the_embedding_starts_with_its_bucket(size, counted):
    assert patched(buckets, size) == ([(0, counted), (128, 200)], 128)


@pytest.mark.core("<0.13")
def test_unpatched_it_lies_in_two():
    with pytest.raises(AssertionError, match="each param only belongs to a single bucket"):
        stock(buckets, 40)
