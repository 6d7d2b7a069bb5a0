"""The contract of every patch that is gated on the installed bridge."""

import pytest

from tests.bridges.drivers import BRIDGE
from tests.bridges.tiers import EACH_BRIDGE
from tests.support import contract

pytestmark = EACH_BRIDGE

PATCH_IDS = contract.patch_ids(BRIDGE)


@pytest.fixture(scope="module")
def findings(request):
    return contract.check(contract.selected(request), "bridges")


@pytest.mark.parametrize("patch_id", PATCH_IDS)
def test_contract(findings, patch_id):
    assert findings[patch_id] == []
