"""The import fix, left out of a process that has not imported the bridge yet."""

import importlib
import os

import pytest

import mcompat
from tests.bridges.drivers import BRIDGE
from tests.bridges.tiers import ONCE
from tests.support.processes import fresh

pytestmark = ONCE


def import_unfixed():
    os.environ["MCOMPAT_DEVICE"] = "cpu"
    mcompat.apply(skip=f"{BRIDGE}-optional-imports,torch-backend")
    importlib.import_module(BRIDGE.replace("-", "."))


@pytest.mark.core("<0.13" if BRIDGE == "mbridge" else ">=0.16")
def test_symptom():
    with pytest.raises(ImportError, match=r"transformer_engine|modelopt"):
        fresh(import_unfixed)
