import multiprocessing
import tempfile

import numpy as np
import torch

from mcompat.versions import matches
from tests.support import models, training
from tests.support.examples import example


@example(
    "schedule-sizes cp-loss-scale optimizer-factory-keywords optimizer-conditions optimizer-config-overrides"
    " optimizer-step-timers twin-param-groups fresh-value-head without-resiliency-ext async-save-names"
    " checkpoint-shape-records checkpoint-plan-validator"
    " checkpoint-embedded-common checkpoint-adam-step checkpoint-sgd-momentum checkpoint-bucket-padding"
    " checkpoint-mixed-dtypes checkpoint-content-metadata checkpoint-optimizer-format checkpoint-resume"
)
def losses_around_a_save_and_a_resume():
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.strategies import filesystem_async

    if getattr(filesystem_async, "_results_queue", True) is None:  # Megatron would spawn it, and import torch again
        filesystem_async._results_queue = multiprocessing.get_context("fork").Manager().Queue()
    ddp, optimizer = training.wrap(models.gpt(models.config(num_layers=1)), distributed_optimizer=True)

    def state(**options):
        weights = ddp.module.sharded_state_dict()
        metadata = {"distrib_optim_sharding_type": "fully_reshardable"}
        return {"model": weights, "optimizer": optimizer.sharded_state_dict(weights, metadata=metadata, **options)}

    before = training.step(ddp, optimizer)
    with tempfile.TemporaryDirectory() as folder:
        dist_checkpointing.save(state(), folder)
        loaded = dist_checkpointing.load(state(is_loading=True), folder)
    ddp.module.load_state_dict(loaded["model"])
    optimizer.load_state_dict(loaded["optimizer"])
    return before, training.step(ddp, optimizer)


@example("checkpoint-harmless-types")
def common_state_with_an_array():
    from megatron.core.dist_checkpointing.strategies import common

    load = common.load_common if matches(">=0.17") else common.TorchCommonLoadStrategy().load_common
    with tempfile.TemporaryDirectory() as folder:
        torch.save({"rate": np.float32(0.5)}, f"{folder}/common.pt")
        return float(load(folder)["rate"])


@example("checkpoint-write-item")
def size_of_one_written_item():
    """A save makes this call in another process."""
    from megatron.core.dist_checkpointing.strategies import filesystem_async
    from torch.distributed.checkpoint import default_planner

    tensor = torch.ones(2)
    [item] = default_planner.create_default_local_save_plan({"weight": tensor}, True).items
    with tempfile.TemporaryFile() as stream:
        return filesystem_async._write_item(stream, tensor, item, "key").size_in_bytes


@example("moe-loss-scale-shape")
def scale_of_the_routers_losses():
    from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler

    MoEAuxLossAutoScaler.set_loss_scale(torch.ones(1))
    return MoEAuxLossAutoScaler.main_loss_backward_scale.item()


@example("checkpoint-bucket-ends")
def keys_of_the_buckets():
    from megatron.core.dist_checkpointing.dict_utils import nested_values

    ddp, optimizer = training.wrap(models.gpt(models.config(num_layers=1)), distributed_optimizer=True)
    state = optimizer.sharded_state_dict(
        ddp.module.sharded_state_dict(), sharding_type="dp_reshardable", is_loading=True
    )
    return sorted({entry.key for entry in nested_values(state) if hasattr(entry, "key")})
