import pytest

from tests.support.toy import installed


@pytest.fixture
def toy(tmp_path):
    with installed(tmp_path) as toy:
        yield toy
