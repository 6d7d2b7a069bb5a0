"""Agreement between releases is checked by the sessions of matrix/selftests.py."""

import functools
import json
import pathlib
import subprocess
import sys
import tempfile

import pytest

from matrix import agreement
from mcompat.selftest.layout import Layout
from mcompat.selftest.rank import run_stages
from tests.support.processes import patched

pytestmark = pytest.mark.ci("0.11", "0.21")


def stages_on_this_rank(layout, folder):
    events = []
    run_stages(layout, folder, lambda **event: events.append(event))
    return [event for event in events if event["event"] == "stage"]


@functools.cache
def curves(layout):
    with tempfile.TemporaryDirectory() as folder:
        stages = patched(stages_on_this_rank, layout, pathlib.Path(folder), ranks=layout.ranks)[0]
    assert {stage["name"]: stage["error"] for stage in stages if stage["error"]} == {}
    return agreement.curves(stages)


@pytest.mark.parametrize("kind", Layout._fields)
@pytest.mark.ci("0.21")
def test_two_ranks_give_the_one_rank_numbers(kind):
    assert curves(Layout(**{kind: 2})) == pytest.approx(curves(Layout()), abs=agreement.TOLERANCE)


def selftest(*options):
    result = subprocess.run([sys.executable, "-m", "mcompat", "selftest", *options], capture_output=True, text=True)
    return result.returncode, result.stdout


@pytest.mark.core("<0.12")
def test_the_command_runs_real_ranks_and_shows_what_fails_without_the_patches():
    code, output = selftest("--no-patches", "--dp", "2", "--device", "cpu", "--json")
    report = json.loads(output)
    failed = {stage["name"]: stage["error"] for stage in report["stages"] if stage["status"] == "failed"}
    assert (code, report["ok"], report["device"], report["layout"]["dp"]) == (1, False, "cpu", 2)
    assert "loss_mask" in failed["loss-mask"]
    assert "train" not in failed


@pytest.mark.core("<0.12")
def test_asking_for_more_gpus_than_there_are_is_an_error(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    code, output = selftest("--device", "cuda")
    assert code == 1
    assert "--device cuda: no GPU found" in output
