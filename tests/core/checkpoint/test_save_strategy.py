"""The version of the default strategy."""

import pytest

from mcompat.errors import UnsupportedError
from tests.support.examples import example
from tests.support.processes import patched, stock


@example("save-strategy-version", 1)
def save_strategy(version):
    from megatron.core.dist_checkpointing.serialization import get_default_save_sharded_strategy

    return type(get_default_save_sharded_strategy("torch_dist", version)).__name__


@pytest.mark.core(">=0.19")
def test_the_save_strategy_version():
    with pytest.raises(TypeError, match="positional"):
        stock(save_strategy, 1)
    assert patched(save_strategy, 1) == "TorchDistSaveShardedStrategy"
    with pytest.raises(UnsupportedError, match="version=2"):
        patched(save_strategy, 2)
