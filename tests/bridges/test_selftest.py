"""`mcompat selftest --model`."""

import json
import shutil
import subprocess
import sys

import pytest

from mcompat import cli
from mcompat.selftest.layout import Layout
from mcompat.selftest.model.request import Request
from mcompat.selftest.rank import run_round_trip
from tests.bridges.drivers import BRIDGE, run, run_without
from tests.bridges.test_saving import sharded
from tests.bridges.tiers import NEWEST, ONCE


@pytest.mark.parametrize("options", [pytest.param([], marks=ONCE), pytest.param(["--tp", "2"], marks=pytest.mark.slow)])
def test_the_command(checkpoint, options):
    saved = checkpoint("qwen3", True, vocab_size=101, num_hidden_layers=4)
    command = [sys.executable, "-m", "mcompat", "selftest", "--model", saved.path, "--first-layers", "2", "--json"]
    done = subprocess.run([*command, "--device", "cpu", *options], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    stages = {stage["name"]: stage for stage in json.loads(done.stdout)["stages"]}
    assert [stage["status"] for stage in stages.values()] == ["passed"] * 5
    assert stages["transformers"]["metrics"]["note"].startswith("2 layers")
    assert stages["logits"]["metrics"]["difference"] < 1e-4


def errors(path, scratch, stages=1):
    events = []
    run_round_trip(Request(path, BRIDGE), Layout(pp=stages), scratch, lambda **event: events.append(event))
    return {event["name"]: event["error"] for event in events if event["event"] == "stage"}


@pytest.mark.parametrize("stages", [pytest.param(2, marks=NEWEST)])
def test_the_first_layer_that_differs_is_named(checkpoint, tmp_path, stages):
    saved = checkpoint("qwen2", num_hidden_layers=4, sliding_window=4, use_sliding_window=True, max_window_layers=2)
    for found in run_without(f"{BRIDGE}-ignored-config", errors, saved.path, tmp_path, stages, ranks=stages):
        assert "layer 2 is the first that differs" in found.pop("logits")
        assert found == dict.fromkeys(["transformers", "load", "export", "save"])


@pytest.mark.parametrize("stages", [pytest.param(1, marks=NEWEST)])
def test_nothing_follows_a_refusal(checkpoint, tmp_path, stages):
    found = run(errors, checkpoint("qwen3", attention_bias=True).path, tmp_path, stages)
    assert list(found) == ["transformers", "load"]
    assert "o_proj.bias" in found["load"]


DAMAGE = {
    "b.safetensors": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "a.safetensors": lambda path: path.unlink(),
    "config.json": lambda path: path.write_text("{"),
    "model.safetensors.index.json": lambda path: path.write_text("[]"),
    "": shutil.rmtree,
}


@pytest.mark.parametrize("file", DAMAGE)
def test_a_damaged_folder_is_named(checkpoint, tmp_path, capsys, file):
    folder = sharded(checkpoint("qwen3"), tmp_path / "model")
    DAMAGE[file](tmp_path / "model" / file)
    assert cli.main(["selftest", "--model", folder]) == 2
    assert f"{tmp_path / 'model' / file} " in capsys.readouterr().err
