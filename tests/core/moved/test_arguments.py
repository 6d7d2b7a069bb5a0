"""Arguments that came and went: accepted where they change nothing, refused where they would."""

import importlib
import inspect

import pytest
import torch

from mcompat.errors import UnsupportedError
from mcompat.versions import matches
from tests.support import models
from tests.support.processes import patched, stock


def initialize(**arguments):
    from megatron.core import parallel_state as mpu

    mpu.initialize_model_parallel(pipeline_model_parallel_size=torch.distributed.get_world_size(), **arguments)
    return (
        mpu.get_pipeline_model_parallel_split_rank(),
        mpu.is_inside_encoder(),
        [mpu.is_inside_encoder(rank) for rank in range(2)],
        mpu.is_inside_decoder(),
        mpu.is_pipeline_stage_before_split(),
        mpu.is_pipeline_stage_after_split(),
    )


NEUTRAL = {
    "pipeline_model_parallel_split_rank": None,
    "encoder_pipeline_model_parallel_size": 0,
    "hybrid_context_parallel": False,
    "dynamic_context_parallel": False,
}


def test_neutral_arguments_of_every_release():
    with pytest.raises(TypeError, match="unexpected keyword"):
        stock(initialize, **NEUTRAL)
    first, last = patched(initialize, ranks=2, **NEUTRAL)
    assert first == (None, True, [True, False], True, True, True)
    assert last == (None, False, [True, False], True, True, True)


def refused_at_start():
    from megatron.core import parallel_state as mpu

    if matches(">=0.14"):
        with pytest.raises(UnsupportedError, match=r"pipeline_model_parallel_split_rank=1.*supports it is 0\.13"):
            initialize(pipeline_model_parallel_split_rank=1)
    if matches("<0.20"):
        with pytest.raises(UnsupportedError, match=r"dynamic_context_parallel=True.*0\.20 or later"):
            initialize(dynamic_context_parallel=True)
    assert not mpu.is_initialized()
    return "dynamic_context_parallel" in inspect.signature(mpu.initialize_model_parallel).parameters


def test_real_values_are_refused_and_not_advertised():
    assert patched(refused_at_start) == matches(">=0.20")


def moe_metrics(**arguments):
    from megatron.core.transformer.moe import moe_utils

    models.initialize()
    for layer, loss in ((1, 1.0), (2, 3.0)):
        moe_utils.save_to_aux_losses_tracker("z_loss", torch.tensor(loss), layer, 2)
    totals = {}

    class Writer:
        def add_scalar(self, name, value, iteration):
            totals.setdefault("written", float(value))

    moe_utils.track_moe_metrics(1.0, 0, Writer(), **arguments, **({"num_layers": 2} if matches(">=0.12") else {}))
    return totals["written"]


@pytest.mark.core("<0.20")
def test_moe_metrics():
    with pytest.raises(TypeError, match="unexpected keyword"):
        stock(moe_metrics, mtp_num_layers=None, num_moe_layers=None)
    assert patched(moe_metrics, mtp_num_layers=None, num_moe_layers=None) == 2.0
    with pytest.raises(UnsupportedError, match="num_moe_layers=1"):
        patched(moe_metrics, num_moe_layers=1)


def gradient_attribute():
    find = importlib.import_module("megatron.core.distributed.finalize_model_grads")._get_main_grad_attr
    plain, buffered = torch.ones(1), torch.ones(1)
    buffered.main_grad = torch.ones(1)
    return find(plain, False), find(buffered, use_custom_fsdp=False), len(inspect.signature(find).parameters)


@pytest.mark.core(">=0.15")
def test_the_fsdp_flag_of_the_gradient_attribute():
    with pytest.raises(TypeError, match="1 positional"):
        stock(gradient_attribute)
    assert patched(gradient_attribute) == ("grad", "main_grad", 1)


def save_strategy(version):
    from megatron.core.dist_checkpointing.serialization import get_default_save_sharded_strategy

    return type(get_default_save_sharded_strategy("torch_dist", version)).__name__


@pytest.mark.core(">=0.19")
def test_the_save_strategy_version():
    with pytest.raises(TypeError, match="positional"):
        stock(save_strategy, 1)
    assert patched(save_strategy, 1) == "TorchDistSaveShardedStrategy"
    with pytest.raises(UnsupportedError, match="version=2"):
        patched(save_strategy, 2)


def split_batches(**layout):
    from megatron.core import parallel_state as mpu
    from megatron.core.utils import get_batch_on_this_cp_rank as split

    models.initialize(**layout)
    group = mpu.get_context_parallel_group()
    forms = [
        ((), {}),
        ((group,), {}),
        ((False, group), {}),
        ((), {"is_hybrid_cp": False, "cp_group": group}),
        ((), {"dynamic_cp": False, "cp_group": group}),
    ]
    results = [split({"tokens": torch.arange(8)[None]}, *args, **kwargs)["tokens"].tolist() for args, kwargs in forms]
    with pytest.raises(UnsupportedError, match="_cp=True"):
        split({}, cp_group=group, **{"is_hybrid_cp" if matches(">=0.21") else "dynamic_cp": True})
    if matches("<0.18"):
        with pytest.raises(UnsupportedError, match="cu_seqlens"):
            split({"cu_seqlens": torch.tensor([0, 8])}, False, group)
    if matches("<0.16") and not layout:
        with pytest.raises(UnsupportedError, match="other than the default"):
            split({}, cp_group=torch.distributed.group.WORLD)
    return results


def test_every_form_splits_a_batch_alike():
    assert patched(split_batches, ranks=2, context_parallel_size=2) == [[[[0, 1, 6, 7]]] * 5, [[[2, 3, 4, 5]]] * 5]


def test_data_parallel_ranks_keep_the_whole_batch():
    assert patched(split_batches, ranks=2) == [[[list(range(8))]] * 5] * 2


def test_stock_takes_only_some_forms():
    with pytest.raises(TypeError, match="get_batch_on_this_cp_rank"):
        stock(split_batches)
