"""Which rows run a test in CI. The others leave it to the `bridges_full` session."""

import pytest

from mcompat.versions import matches
from tests.bridges.drivers import BRIDGE


def in_ci(mbridge, megatron_bridge):
    """Marks for a test. Each argument lists ranges of megatron-core releases."""
    return [] if any(map(matches, mbridge if BRIDGE == "mbridge" else megatron_bridge)) else [pytest.mark.slow]


# For what depends on the bridge and on transformers, and hardly on the core.
EACH_BRIDGE = in_ci(["<0.12", ">=0.21"], [">=0.11"])
NEWEST = in_ci([">=0.21"], [">=0.21"])
# For what starts interpreters of its own.
ONCE = in_ci(["<0.12"], ["==0.16.*"])
# For what takes several ranks, and differs little between a bridge's releases.
TWO_OF_EACH = in_ci(["<0.12", ">=0.21"], ["==0.16.*", ">=0.21"])
