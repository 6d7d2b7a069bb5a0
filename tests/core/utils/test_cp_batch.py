"""Each form of `get_batch_on_this_cp_rank`."""

import pytest
import torch

from mcompat.errors import UnsupportedError
from mcompat.versions import matches
from tests.support import models
from tests.support.processes import patched, stock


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
