"""What Megatron-LM saves beside the weights, as another release wrote it."""

import argparse
import enum
from unittest import mock

import pytest
import torch

from tests.support import models
from tests.support.examples import example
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


def load_rerun_state(folder, saved_shape):
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.mapping import ShardedObject

    def state(shape, data):
        part = ShardedObject("rerun_state_machine_state", data, shape, (0,) * len(shape))
        return {"rerun_state_machine": {"mode": 1, "sharded": part}, "other": ShardedObject("other", data, (1,), (0,))}

    models.initialize()
    dist_checkpointing.save(state(saved_shape, "saved"), str(folder))
    loaded = dist_checkpointing.load(state((1, 1), None), str(folder))
    return loaded["other"], loaded.get("rerun_state_machine")


@pytest.mark.ci("0.13", "0.21")
@pytest.mark.parametrize(("saved_shape", "rerun"), [((1, 1), {"mode": 1, "sharded": "saved"}), ((1,), None)])
def test_the_rerun_state_of_another_layout_is_left_out(tmp_path, saved_shape, rerun):
    assert patched(load_rerun_state, tmp_path, saved_shape) == ("saved", rerun)


@example("checkpoint-uncached-index")
def reader_with_a_cache():
    from megatron.core.dist_checkpointing.strategies.torch import _get_filesystem_reader

    return isinstance(_get_filesystem_reader(".", cache_metadata=True), torch.distributed.checkpoint.FileSystemReader)


@pytest.mark.core(">=0.20")
def test_asking_for_a_cached_index_needs_no_other_package():
    assert patched(reader_with_a_cache)
    with pytest.raises(ModuleNotFoundError, match="nvidia_resiliency_ext"):
        stock(reader_with_a_cache)
