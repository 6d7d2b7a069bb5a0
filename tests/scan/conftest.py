import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def wheel():
    """`nox -s scan` downloads the wheels."""
    return lambda name, version: next(Path(os.environ["MCOMPAT_TEST_WHEELS"]).glob(f"{name}-{version}-*.whl"))
