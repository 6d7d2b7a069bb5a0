import sys

import pytest

from tests.doctor.sites import Interpreter, Shelf, Site


@pytest.fixture(scope="session")
def shelf(tmp_path_factory):
    return Shelf(tmp_path_factory.mktemp("shelf"))


@pytest.fixture
def bare(tmp_path, shelf):
    """Neither torch nor Megatron."""
    return Site(tmp_path, shelf)


@pytest.fixture
def site(bare):
    """torch and numpy 2, without Megatron."""
    return bare.with_torch()


@pytest.fixture
def healthy(site):
    return site.install("megatron-core==0.16.1")


@pytest.fixture
def row(tmp_path):
    """The environment that the tests run in. Its bytecode is cached, which makes real imports cheaper."""
    return Interpreter(sys.executable, tmp_path)
