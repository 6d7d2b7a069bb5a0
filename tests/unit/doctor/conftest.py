import pytest

from mcompat.cli import main


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Calls the command in `tmp_path`. Returns its exit code, output and error output."""
    monkeypatch.chdir(tmp_path)

    def call(*args):
        try:
            code = main([str(arg) for arg in args])
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return call
