"""The contract that every patch inherits from being in the manifest."""

import pytest

from tests.support import contract

PATCH_IDS = contract.patch_ids()


@pytest.fixture(scope="module")
def findings(request):
    ids = contract.selected(request)
    # Tracing a model takes ten seconds, so CI compiles a patch's examples only where the patch changes.
    return contract.check(ids, "core", contract.changed_here(ids) if request.config.option.markexpr else ids)


@pytest.mark.parametrize("patch_id", PATCH_IDS)
def test_contract(findings, patch_id):
    assert findings[patch_id] == []
