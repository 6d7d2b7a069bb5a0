import sys

import pytest

from mcompat import MCompatError
from tests.support.examples import example
from tests.support.processes import patched, stock


@example("dataset-helpers-built")
def compile_and_index():
    import numpy as np
    from megatron.core.datasets.utils import compile_helpers

    compile_helpers()
    from megatron.core.datasets import helpers

    return helpers.build_sample_idx(np.array([5, 4], np.int32), np.array([0, 1], np.int32), 4, 1, 9).tolist()


def test_the_wheels_library_serves():
    assert patched(compile_and_index) == [[0, 0], [0, 4], [1, 3]]
    with pytest.raises((SystemExit, FileNotFoundError)):  # the second on a machine without make
        stock(compile_and_index)


def without_the_library():
    sys.modules["megatron.core.datasets.helpers_cpp"] = None
    compile_and_index()


def test_a_missing_library_is_named():
    with pytest.raises(MCompatError, match="no helpers_cpp library"):
        patched(without_the_library)
