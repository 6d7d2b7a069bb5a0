"""What newer releases have and older ones are given, on TransformerEngine's layers, NCCL and CUDA's generator."""

from dataclasses import replace

import pytest

from mcompat.versions import matches
from tests.checkpoints.scenarios import TE
from tests.core.checkpoint.test_group_steps import first_steps
from tests.core.gradients.test_options import draws
from tests.core.model.test_later_options import reaches, recorded_losses, spreads
from tests.support.gpu import on_gpu, stock_on_gpu


def test_some_layers_have_no_window():
    assert on_gpu(reaches, [0, 1, 1, 0]) == [8, 3, 3, 8]
    assert on_gpu(reaches, pipeline_model_parallel_size=2, ranks=2) == [[3, 3], [8, 3]]


def test_the_embeddings_are_drawn_by_their_own_rule():
    assert on_gpu(spreads) == [[1, 1, 0], [3, 3, 0]]


def test_nested_forks_draw_each_stream_in_order():
    one_after_another = stock_on_gpu(draws, nested=False)
    assert on_gpu(draws) == one_after_another
    assert (stock_on_gpu(draws) == one_after_another) == matches(">=0.16")


@pytest.mark.core(">=0.18")
def test_a_framework_records_its_own_prediction_loss():
    assert on_gpu(recorded_losses, ranks=2) == [[{"mtp_1 loss": 1.0, "mtp_2 loss": 2.0}] * 2] * 2


@pytest.mark.core("==0.14.*")
def test_a_chain_steps_after_it_was_asked_for_its_state():
    chain = replace(TE, moe=True, experts_apart=True)
    assert on_gpu(first_steps, True, chain) == on_gpu(first_steps, False, chain)
