import pytest

from mcompat.cli import main
from tests.checkpoints import published


@pytest.fixture
def source(tmp_path):
    """0.11's flattened optimizer state from two ranks, with a Namespace and a numpy array in its common state."""
    return published.unpack("0.11.0-flattened", tmp_path / "source")[0]


@pytest.fixture
def command(capsys):
    """Run `mcompat checkpoint`, and return its exit code and all that it printed."""

    def run(*arguments):
        code = main(["checkpoint", *map(str, arguments)])
        return code, "".join(capsys.readouterr())

    return run
