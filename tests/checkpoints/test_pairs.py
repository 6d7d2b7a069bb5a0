"""Resume, on the installed release, what `save_all` wrote on others. The `checkpoints` nox sessions run this."""

import dataclasses
import os
import re
from pathlib import Path

import pytest
import torch

from mcompat.cli import main
from mcompat.distcp.summary import summarize
from mcompat.versions import installed, matches
from tests.checkpoints import draws, job
from tests.checkpoints.scenarios import SCENARIOS
from tests.support.processes import patched, stock

SOURCES = [Path(folder) for folder in os.environ.get("SAVED_CHECKPOINTS", "").split(os.pathsep) if folder]
# Megatron as published resumes the distributed optimizer only with a fused Adam.
CONVERTED = ("plain", "fused", "fused-data-to-tensor-parallel", "fused-buckets")


def cases(names):
    saved = [(source, name) for source in SOURCES for name in names if (source / name).exists()]
    saved = [(source, name) for source, name in saved if SCENARIOS[name].resumed.runs_here]
    return pytest.mark.parametrize(("source", "name"), saved, ids=[f"{source.name}-{name}" for source, name in saved])


@cases(SCENARIOS)
def test_the_resumed_run_is_the_uninterrupted_one(source, name):
    scenario = SCENARIOS[name]
    resumed = patched(job.resumed, scenario.resumed, source / name, ranks=scenario.resumed.ranks)[0]
    job.assert_resumed(scenario, resumed, torch.load(source / f"{name}.pt"))


@pytest.mark.parametrize("draw", [draw for draw in draws.chosen() if matches(f"=={draw.loader}")], ids=lambda d: d.name)
def test_a_drawn_resume_is_exact_or_refused_on_every_rank(draw):
    source, scenario = SOURCES[0].with_name(draw.saver), draw.scenario
    print(draw)
    outcomes = patched(job.resumed_or_refused, scenario.resumed, source / draw.name, ranks=scenario.resumed.ranks)
    refusals = [outcome for outcome in outcomes if isinstance(outcome, str)]
    if refusals:
        assert len(refusals) == len(outcomes)
        assert [refusal for refusal in refusals if not re.search(draw.excuse, refusal)] == []
        return
    expected = torch.load(source / f"{draw.name}.pt")
    if scenario.saved.bf16 and not scenario.saved.steps and scenario.tolerance:
        # Adam's first step follows the gradients' signs, so other roundings soon give other moments.
        start = dataclasses.replace(scenario.resumed, lr=scenario.saved.lr)
        started = patched(job.started_from_weights, start, source / draw.name, ranks=start.ranks)[0]
        job.assert_same_state(outcomes[0]["after"], started["after"])
        expected = {**expected, "after": started["after"]}
    # Releases add up the gradient norm in different orders.
    job.assert_resumed(scenario, outcomes[0], expected, 1e-6 * (draw.saver != draw.loader))


@cases(CONVERTED)
def test_the_unpatched_release_loads_a_converted_copy(source, name, tmp_path, capsys):
    arguments = [str(source / name), str(tmp_path / "copy"), "--to", installed().version, "--grad-dtype", "float32"]
    code = main(["checkpoint", "convert", *arguments])
    if name == "fused-buckets" and matches("<0.15") and source.name >= "0.15":
        assert code == 1
        assert "that release lacks dp_reshardable" in capsys.readouterr().err
        return
    assert code == 0
    resumed = dataclasses.replace(SCENARIOS[name].resumed, format=None)
    loaded = stock(job.loaded_by_stock, resumed, tmp_path / "copy", ranks=resumed.ranks)[0]
    job.assert_same_state(loaded, torch.load(source / f"{name}.pt")["before"])


@cases(["plain", "distributed", "fused-buckets"])
def test_inspect_names_the_writer_among_few(source, name):
    summary = summarize(source / name)
    assert source.name.rpartition(".")[0] in summary.written_by
    assert len(summary.written_by) <= 4
    assert [optimizer.step for optimizer in summary.optimizers] == [2]
    assert summary.with_mcompat.loads


@cases(["plain"])
def test_inspect_knows_whether_the_unpatched_release_loads_it(source, name):
    if summarize(source / name).without_mcompat.loads:
        loaded = stock(job.loaded_by_stock, SCENARIOS[name].resumed, source / name)
        job.assert_same_state(loaded, torch.load(source / f"{name}.pt")["before"])
    else:
        with pytest.raises(Exception, match=r"common\.pt|iterdir|MCoreMetadata"):
            stock(job.loaded_by_stock, SCENARIOS[name].resumed, source / name)
