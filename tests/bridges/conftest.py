import functools

import pytest

from tests.bridges import checkpoints
from tests.bridges.drivers import BRIDGE

collect_ignore = ["with_megatron_bridge" if BRIDGE == "mbridge" else "with_mbridge"]


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint(family, **config)` saves a tiny transformers model, once."""

    @functools.cache
    def make(family, tied=False, without=(), **config):
        return checkpoints.save(tmp_path_factory.mktemp(family), family, tied, without, **config)

    return make
