"""The walk-throughs print what the manual says that they print."""

import contextlib
import io
import runpy
from pathlib import Path

import pytest

from mcompat import cli
from tests.support.processes import patched, stock

ROOT = Path(__file__).parents[3]
MANUAL = (ROOT / "docs" / "walkthroughs.md").read_text()

pytestmark = pytest.mark.ci("0.12", "0.21")


def train(folder):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        runpy.run_path(str(ROOT / "examples" / "train.py"))["main"](folder)
    return "".join(line for line in text.getvalue().splitlines(keepends=True) if line.startswith("step"))


def test_training_and_resuming(tmp_path):
    for _ in ("train", "resume"):
        assert f"examples/train.py ckpt\n{patched(train, tmp_path / 'ckpt', distributed=False)}```" in MANUAL


@pytest.mark.core(">=0.16")
def test_the_error(tmp_path):
    with pytest.raises(TypeError) as caught:
        stock(train, tmp_path / "ckpt", distributed=False)
    assert f"TypeError: {caught.value}" in MANUAL


def test_the_scan(capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert cli.main(["scan", "examples/train.py", "--to", "0.21"]) == 0
    assert capsys.readouterr().out.partition("Checked")[0] in MANUAL
