"""`--job`: reading what users give it, and the table that it is checked against."""

import json

import pytest

from mcompat.doctor import job
from mcompat.errors import UsageError
from mcompat.patches.manifest import PATCHES
from mcompat.versions.differences import DIFFERENCES, touching
from mcompat.versions.job import Job
from mcompat.versions.ranges import fit
from mcompat.versions.table import CORE, CORE_RELEASES

OPTIONS = {"tensor_model_parallel_size": 2, "calculate_per_token_loss": True, "moe_aux_loss_coeff": [0.1, 0.0]}


@pytest.mark.parametrize(
    "items",
    [
        ["tp=2", "calculate_per_token_loss=true", "moe_aux_loss_coeff=0.1,0"],
        ["TP=2,calculate-per-token-loss=1, moe_aux_loss_coeff=[1e-1, 0]"],
        [" tensor_model_parallel_size = '2' calculate_per_token_loss=True\r", "moe_aux_loss_coeff=0.1 0"],
    ],
)
def test_options_as_typed(items):
    assert job.read(items) == (OPTIONS, [])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_and_an_override(tmp_path, encoding):
    saved = {"model": {**OPTIONS, "context_parallel_size": 2, "hidden_size": 8}, "rollout": {"tp": 8}}
    (path := tmp_path / "transformer_config.json").write_text(json.dumps(saved, indent=1), encoding, newline="\r\n")
    for source in (path, tmp_path):
        assert job.read([str(source), "cp=4", "hidden_size=8"]) == (
            {**OPTIONS, "context_parallel_size": 4},
            ["hidden_size"],
        )


@pytest.mark.parametrize(
    ("items", "text", "words"),
    [
        (["tp=two"], "", "takes a positive whole number"),
        (["tp=0"], "", "takes a positive whole number"),
        (["bf16=maybe"], "", "takes true or false"),
        (["num_moe_expert=8"], "", "Did you mean num_moe_experts"),
        (["sequence_parallel"], "", "takes KEY=VALUE"),
        (["a.json", "b.json"], "", "one file"),
        (["a.json"], "tp: 2", "is not JSON"),
        (["a.json"], '{"hidden_size": 8}', "none of Megatron's options"),
        (["a.json"], '{"actor": {"tp": 2}, "critic": {"tp": 4}}', "actor.tp and critic.tp"),
        pytest.param(["a.json"], '{"a":' * 50 + "1" + "}" * 50, "nested too deeply", id="deep"),
        (["."], "", "no distributed checkpoint"),
    ],
)
def test_bad_input_is_named(tmp_path, monkeypatch, items, text, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(UsageError, match=words):
        job.read(items)


def test_each_row_names_a_patch_of_its_kind_that_covers_its_releases():
    patches = {patch.id: patch for patch in PATCHES}
    assert len({row.id for row in DIFFERENCES}) == len(DIFFERENCES)
    for row in (row for row in DIFFERENCES if row.patch):
        patch = patches[row.patch]
        assert patch.kind == {"corrected": "correction", "aligned": "alignment"}[row.standing], row.id
        assert all(fit(core, patch.when[CORE]) for core in CORE_RELEASES if fit(core, row.when)), row.id


def test_a_plain_job_is_touched_by_no_convention():
    assert [row.id for row in touching(Job({}), lambda _: True) if row.standing in ("aligned", "remains")] == []
