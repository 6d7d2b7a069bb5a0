"""Arguments of `initialize_model_parallel` that came and went."""

import inspect

import pytest
import torch

from mcompat.errors import UnsupportedError
from mcompat.versions import matches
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
