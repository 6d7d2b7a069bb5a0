"""What Megatron-LM saves beside the weights, as another release wrote it."""

import argparse
import enum
from unittest import mock

import pytest
import torch

from tests.support import models
from tests.support.processes import patched, stock


def load_newer(folder):
    from megatron.core.dist_checkpointing.strategies import common
    from megatron.core.transformer import enums

    scope = enum.Enum("InferenceCudaGraphScope", "none layer block", module=enums.__name__)
    with mock.patch.object(enums, scope.__name__, scope, create=True):
        torch.save({"args": argparse.Namespace(scope=scope.none, lr=0.5)}, folder / "common.pt")
    load = getattr(common, "load_common", None) or common.TorchCommonLoadStrategy().load_common
    return vars(load(folder)["args"])


@pytest.mark.core("<0.18")
def test_the_other_arguments_load(tmp_path):
    assert patched(load_newer, tmp_path) == {"scope": "InferenceCudaGraphScope(1)", "lr": 0.5}
    with pytest.raises(Exception, match="InferenceCudaGraphScope"):
        stock(load_newer, tmp_path)


def load_generators(folder, saved_by_rank):
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.mapping import ShardedObject

    models.initialize()
    rank = torch.distributed.get_rank()

    def generators(by_rank, data):
        shape, offset, replica = ((1, 1, 2), (0, 0, rank), 0) if by_rank else ((1, 1), (0, 0), rank)
        return {"rng_state": ShardedObject("rng_state", data, shape, offset, replica)}

    dist_checkpointing.save(generators(saved_by_rank, [f"of rank {rank}"]), str(folder))
    return dist_checkpointing.load(generators(not saved_by_rank, None), str(folder))["rng_state"]


@pytest.mark.ci("0.11", "0.21")
@pytest.mark.parametrize(("saved_by_rank", "second"), [(True, "of rank 1"), (False, "of rank 0")])
def test_the_generators_load_in_either_layout(tmp_path, saved_by_rank, second):
    assert patched(load_generators, tmp_path, saved_by_rank, ranks=2) == [["of rank 0"], [second]]
