"""The arguments in a newer Megatron-LM's checkpoint hold an enum that this release lacks."""

import argparse
import enum
from unittest import mock

import pytest
import torch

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
