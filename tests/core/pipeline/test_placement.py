"""Layer placement for any stage of any rank, asked from one process."""

import pytest
import torch

from mcompat.errors import UsageError
from tests.support.processes import patched, stock


def two_by_two(**fields):
    """The config, with globals that point at the first chunk of the second rank."""
    from megatron.core import parallel_state as mpu
    from megatron.core.transformer import TransformerConfig

    mpu.set_pipeline_model_parallel_world_size(2)
    mpu.set_pipeline_model_parallel_rank(1)
    mpu.set_virtual_pipeline_model_parallel_world_size(2)
    mpu.set_virtual_pipeline_model_parallel_rank(0)
    sizes = {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2, "num_layers": 8}
    return TransformerConfig(hidden_size=8, num_attention_heads=2, pipeline_dtype=torch.float32, **{**sizes, **fields})


def own_rank():
    from megatron.core import parallel_state as mpu
    from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

    config = two_by_two()
    return (
        [mpu.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage) for stage in (0, 1)],
        [mpu.is_pipeline_last_stage(vp_stage=stage) for stage in (0, 1)],
        [get_transformer_layer_offset(config, vp_stage=stage) for stage in (0, 1)],
        mpu.get_virtual_pipeline_model_parallel_rank(),
    )


def test_the_argument_wins_over_a_stale_global():
    assert patched(own_rank) == ([False, True], [True, True], [2, 6], 0)


@pytest.mark.core("<0.13")
def test_stock_rejects_vp_stage():
    with pytest.raises(TypeError, match="vp_stage"):
        stock(own_rank)


CHUNKS = [(0, 0), (0, 1), (1, 0), (1, 1)]  # stage and rank, in the order of the layers


def placement(with_globals=True, **fields):
    from megatron.core import parallel_state as mpu
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.transformer.transformer_block import get_num_layers_to_build
    from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

    config = two_by_two(**fields)
    if not with_globals:
        mpu.destroy_model_parallel()
    specs = [get_gpt_decoder_block_spec(config, False, vp_stage=stage, pp_rank=rank) for stage, rank in CHUNKS]
    counts = [get_num_layers_to_build(config, vp_stage=stage, pp_rank=rank) for stage, rank in CHUNKS]
    offsets = [get_transformer_layer_offset(config, stage, rank) for stage, rank in CHUNKS]
    assert not with_globals or mpu.get_pipeline_model_parallel_rank() == 1
    return offsets, counts, [len(spec.layer_specs) for spec in specs]


def test_other_ranks():
    ends = {"account_for_embedding_in_pipeline_split": True, "account_for_loss_in_pipeline_split": True}
    assert patched(placement, num_layers=6, **ends) == ([0, 1, 3, 5], [1, 2, 2, 1], [1, 2, 2, 1])


@pytest.mark.core("<0.13")
def test_no_parallel_state_is_needed():
    assert patched(placement, with_globals=False) == ([0, 2, 4, 6], [2] * 4, [2] * 4)


@pytest.mark.core("<0.15")
def test_stock_rejects_pp_rank():
    with pytest.raises(TypeError, match=r"vp_stage|pp_rank"):
        stock(placement)


LAYOUT = {"pipeline_model_parallel_layout": "Et|tt|ttt|ttttL", "num_layers": 10}


@pytest.mark.core(">=0.13")
def test_other_ranks_with_a_layout():
    assert patched(placement, **LAYOUT) == ([0, 1, 3, 6], [1, 2, 3, 4], [1, 2, 3, 4])


@pytest.mark.core(">=0.15")
def test_stock_answers_for_its_own_rank_with_a_layout():
    assert stock(placement, **LAYOUT)[:2] == ([1, 1, 6, 6], [2, 2, 4, 4])


def mtp_layers():
    from megatron.core.transformer.multi_token_prediction import get_mtp_layer_offset, get_mtp_num_layers_to_build

    config = two_by_two(mtp_num_layers=1)
    assert get_mtp_layer_offset(config, vp_stage=1, pp_rank=1) == 0
    return [get_mtp_num_layers_to_build(config, vp_stage=stage, pp_rank=rank) for stage, rank in CHUNKS]


@pytest.mark.core(">=0.12")
def test_mtp_is_on_the_last_chunk_alone():
    assert patched(mtp_layers) == [0, 0, 0, 1]


def globals_after_failures():
    from megatron.core import parallel_state as mpu
    from megatron.core.transformer.transformer_block import get_num_layers_to_build

    config = two_by_two()
    with pytest.raises(UsageError, match="vp_stage=2 is out of range: there are 2"):
        get_num_layers_to_build(config, vp_stage=2, pp_rank=0)
    config.num_layers = 7
    with pytest.raises(AssertionError, match="divisible"):
        get_num_layers_to_build(config, vp_stage=1, pp_rank=0)
    return mpu.get_virtual_pipeline_model_parallel_rank(), mpu.get_pipeline_model_parallel_rank()


@pytest.mark.core("<0.13")
def test_the_globals_are_restored_after_an_error():
    assert patched(globals_after_failures) == (0, 1)


def schedules():
    from megatron.core.pipeline_parallel import get_forward_backward_func

    two_by_two()
    sizes = [{"pp_size": 1}, {"pp_size": 2}, {"pp_size": 2, "vp_size": 2}, {}]
    return [get_forward_backward_func(**size).__name__.removeprefix("forward_backward_") for size in sizes]


def test_sizes_choose_the_schedule():
    interleaved = "pipelining_with_interleaving"
    assert patched(schedules) == ["no_pipelining", "pipelining_without_interleaving", interleaved, interleaved]


@pytest.mark.core("<0.16")
def test_stock_rejects_sizes():
    with pytest.raises(TypeError, match="pp_size"):
        stock(schedules)
