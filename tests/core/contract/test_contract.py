"""The contract that every patch inherits from being in the manifest."""

import pytest

from tests.support import contract

PATCH_IDS = contract.patch_ids()


@pytest.fixture(scope="module")
def findings(request):
    return contract.check(contract.selected(request), "core")


@pytest.mark.parametrize("patch_id", PATCH_IDS)
def test_contract(findings, patch_id):
    assert findings[patch_id] == []
