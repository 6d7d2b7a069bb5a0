import pytest
import torch

from tests.core.attention import segments
from tests.support.processes import fresh


def errors(causal):
    layouts = [(1, 1), (8, 1), (4, 2), (6, 3)]
    heads = [((4, 2), (16, 16)), ((2, 1), (12, 6)), ((2, 2), (6, 12))]
    return [
        segments.worst_error((0, 13, 1, 0, 24, 2), *layout, causal, torch.float32, "cpu", *shape)
        for layout in layouts
        for shape in heads
    ]


@pytest.mark.parametrize("causal", [True, False])
def test_segments_equal_a_float64_softmax(causal):
    assert all(error < 1e-5 for error in fresh(errors, causal))
