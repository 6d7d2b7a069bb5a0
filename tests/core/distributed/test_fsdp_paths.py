import contextlib

import pytest
import torch

from mcompat.errors import UnsupportedError
from mcompat.versions import matches
from tests.support import models
from tests.support.examples import example
from tests.support.processes import patched


def classes():
    from megatron.core.distributed import FullyShardedDataParallel, custom_fsdp
    from megatron.core.distributed.fsdp import mcore_fsdp_adapter

    return len(
        {FullyShardedDataParallel, *(each.FullyShardedDataParallel for each in (custom_fsdp, mcore_fsdp_adapter))}
    )


def test_every_path_gives_one_class():
    assert patched(classes) == 1


@example("fsdp-class", core=">=0.14")
def flag_after_wrapping():
    from megatron.core.distributed import DistributedDataParallelConfig
    from megatron.core.distributed.custom_fsdp import FullyShardedDataParallel
    from torch.distributed.device_mesh import _mesh_resources

    config = DistributedDataParallelConfig(use_custom_fsdp=True, data_parallel_sharding_strategy="no_shard")
    is_refused = matches("<0.15") and not hasattr(_mesh_resources, "child_to_root_mapping")
    with pytest.raises(UnsupportedError, match="FSDP on this torch") if is_refused else contextlib.nullcontext():
        FullyShardedDataParallel(config=models.config(), ddp_config=config, module=torch.nn.Linear(2, 2))
    return config.use_megatron_fsdp


def flag():
    models.initialize()
    return flag_after_wrapping()


@pytest.mark.core(">=0.14")
def test_the_old_flag_sets_the_one_that_megatron_reads():
    assert patched(flag)
