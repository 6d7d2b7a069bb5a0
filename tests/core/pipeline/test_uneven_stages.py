"""Uneven pipeline stages on two ranks, against the same model on one."""

import pytest

from mcompat import UsageError
from tests.support import models, training
from tests.support.processes import patched, stock

FIRST, LAST = "num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage"


def train(stages, *splits):
    """For each split of three layers, this rank's layer numbers and two steps' losses."""
    models.initialize(pipeline_model_parallel_size=stages)
    results = []
    for split in splits:
        model = models.gpt(models.config(num_layers=3, **split))
        assert {name: getattr(model.config, name) for name in split} == split
        ddp, optimizer = training.wrap(model)
        losses = [training.step(ddp, optimizer, seed) for seed in range(2)]
        results.append(([layer.layer_number for layer in model.decoder.layers], losses))
    return results


def test_two_uneven_stages_train_like_one_rank():
    [(_, expected)] = stock(train, 1, {})
    first, second = patched(train, 2, {FIRST: 2, LAST: 1}, {FIRST: 1}, {LAST: 1}, ranks=2)
    assert [numbers for numbers, _ in first + second] == [[1, 2], [1], [1, 2], [3], [2, 3], [3]]
    for _, losses in second:
        assert losses == pytest.approx(expected, abs=1e-5)


@pytest.mark.core("<0.13")
def test_stock_needs_a_middle_stage():
    with pytest.raises(ZeroDivisionError):
        stock(train, 2, {FIRST: 2, LAST: 1}, ranks=2)


@pytest.mark.core("<0.13")
def test_stages_that_do_not_add_up_are_an_error():
    with pytest.raises(UsageError, match="1 and 1 layers cannot hold 3"):
        patched(train, 2, {FIRST: 1, LAST: 1}, ranks=2)


def interleaved_offsets(stages, layers, split):
    """The first layer of each chunk, in the model's order."""
    from megatron.core import parallel_state
    from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

    from mcompat.versions import matches

    models.initialize()
    sizes = {"pipeline_model_parallel_size": stages, "virtual_pipeline_model_parallel_size": 2}
    config, offsets = models.config(num_layers=layers, **sizes, **split), []
    parallel_state.set_pipeline_model_parallel_world_size(stages)
    parallel_state._VIRTUAL_PIPELINE_MODEL_PARALLEL_WORLD_SIZE = 2
    for chunk in range(2):
        for rank in range(stages):
            parallel_state.set_pipeline_model_parallel_rank(rank)
            parallel_state._VIRTUAL_PIPELINE_MODEL_PARALLEL_RANK = chunk
            offsets.append(get_transformer_layer_offset(config, *[chunk] if matches(">=0.13") else []))
    return offsets


@pytest.mark.parametrize(
    ("stages", "layers", "split", "expected"),
    [
        (2, 6, {FIRST: 4, LAST: 2}, [0, 2, 3, 5]),
        (2, 6, {LAST: 2}, [0, 2, 3, 5]),
        (3, 10, {LAST: 2}, [0, 2, 4, 5, 7, 9]),
    ],
)
def test_interleaved_chunks_follow_one_another(stages, layers, split, expected):
    assert patched(interleaved_offsets, stages, layers, split) == expected


def test_stock_cannot_interleave_without_a_middle_stage():
    with pytest.raises(ZeroDivisionError):
        stock(interleaved_offsets, 2, 6, {FIRST: 4, LAST: 2})


@pytest.mark.core("<0.14")
def test_stock_gives_two_stages_the_same_layers():
    assert stock(interleaved_offsets, 2, 6, {LAST: 2}) == [0, 0, 3, 3]


def interleaved_layers(*splits):
    sizes = {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2}
    models.initialize(**sizes)
    configs = [models.config(num_layers=6, **sizes, **split) for split in splits]
    ends = {"pre_process": False, "post_process": False}
    return [
        [
            [layer.layer_number for layer in models.gpt(config, vp_stage=stage, **ends).decoder.layers]
            for stage in (0, 1)
        ]
        for config in configs
    ]


def test_two_ranks_build_their_uneven_interleaved_chunks():
    first, second = patched(interleaved_layers, {FIRST: 4, LAST: 2}, {LAST: 2}, ranks=2)
    assert (first, second) == ([[[1, 2], [4, 5]]] * 2, [[[3], [6]]] * 2)
