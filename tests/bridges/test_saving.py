"""A save writes everything or raises everywhere, and never harms the folder that was there."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import mcompat
from mcompat import hf_folder
from mcompat.versions import matches
from tests.bridges.drivers import BRIDGE, Driver, assert_exported, error_of, run, run_without, start
from tests.bridges.tiers import NEWEST, TWO_OF_EACH

pytestmark = TWO_OF_EACH

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def sharded(saved, folder, extra=None, **config):
    """A copy in two shards. The second holds the head, the final norm and `extra`."""
    folder.mkdir()
    weights = {**saved.weights, **(extra or {})}
    files = {
        name: f"{'a' if 'layers.0' in name or 'layers.1' in name or 'embed' in name else 'b'}.safetensors"
        for name in weights
    }
    for file in set(files.values()):
        save_file(
            {name: weights[name].clone() for name in weights if files[name] == file}, folder / file, {"format": "pt"}
        )
    hf_folder.write_json(folder / hf_folder.INDEX, {"metadata": {}, "weight_map": files})
    hf_folder.write_json(folder / "config.json", {**json.loads(Path(saved.path, "config.json").read_text()), **config})
    return str(folder)


def weights_in(folder):
    return {name: load_file(folder / file)[name] for name, file in hf_folder.checked(folder).items()}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def loaded(source, **layout):
    start(**layout)
    driver = Driver(source)
    return driver, driver.build()


def save(source, target, **layout):
    driver, chunks = loaded(source, **layout)
    return error_of(driver.save, chunks, target)


@pytest.mark.parametrize("name", ["mtp.fc.weight", "model.layers.2.eh_proj.weight"])
def test_prediction_layers_that_the_model_lacks_cost_no_shard(checkpoint, tmp_path, name):
    saved, extra = checkpoint("qwen3"), {name: torch.ones(32, 64)}
    source = sharded(saved, tmp_path / "source", extra)
    assert run(save, source, tmp_path / "out", ranks=2, pp=2) == [None, None]
    assert_exported(weights_in(tmp_path / "out").items(), {**saved.weights, **extra})
    if name.startswith("mtp") and not matches(">=0.5", "megatron-bridge"):
        run_without(f"{BRIDGE}-strict-saving", save, source, tmp_path / "stock")
        assert not (tmp_path / "stock" / "b.safetensors").exists()


def test_prediction_layers_that_the_config_turns_off_are_left_out(checkpoint, tmp_path):
    saved = checkpoint("qwen3")
    source = sharded(saved, tmp_path / "source", {"mtp.fc.weight": torch.ones(2)}, num_nextn_predict_layers=0)
    run(save, source, tmp_path / "out")
    assert_exported(weights_in(tmp_path / "out").items(), saved.weights)


def save_allowing(name, *args):
    mcompat.allow_partial_load(name)
    return save(*args)


def test_any_other_weight_is_named_on_every_rank(checkpoint, tmp_path):
    saved = checkpoint("qwen3")
    source, old = sharded(saved, tmp_path / "source", {"model.probe.weight": torch.ones(2)}), tmp_path / "old"
    before = contents(shutil.copytree(saved.path, old))
    for error in run(save, source, old, ranks=2, tp=2):
        assert "model.probe.weight" in error
    assert contents(old) == before
    assert run(save_allowing, "model.probe.*", source, old) is None
    assert_exported(weights_in(old).items(), saved.weights)
    assert not (old / "model.safetensors").exists()  # transformers would prefer it to the new shards


def save_to_a_full_disk(source, target):
    import resource
    import signal

    driver, chunks = loaded(source, tp=2)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, resource.RLIM_INFINITY))
    return error_of(driver.save, chunks, target)


def test_a_write_that_fails_raises_on_every_rank_and_leaves_nothing(checkpoint, tmp_path):
    source = sharded(checkpoint("qwen3"), tmp_path / "source")
    for error in run(save_to_a_full_disk, source, tmp_path / "out", ranks=2):
        assert "cannot save" in error
    assert not (tmp_path / "out").exists()


def save_with_snapshots(source, target):
    """What a kill would leave at each step: a copy of the folder before every change of a name in it."""
    driver, chunks = loaded(source)
    for parameter in chunks[0].parameters():
        parameter.data.add_(1)
    snapshots = []

    def watched(function):
        def step(*args, **kwargs):
            snapshots.append(shutil.copytree(target, f"{target}-{len(snapshots)}", ignore=shutil.ignore_patterns(".*")))
            return function(*args, **kwargs)

        return step

    os.replace, os.unlink, os.link = map(watched, (os.replace, os.unlink, os.link))
    driver.save(chunks, target)
    return snapshots


@pytest.mark.parametrize(("old", "new"), [("shards", "shards"), ("file", "shards"), ("shards", "file")])
def test_a_save_that_is_killed_leaves_the_old_model_or_the_new(checkpoint, tmp_path, old, new):
    saved = checkpoint("qwen3")
    sources = {"file": saved.path, "shards": sharded(saved, tmp_path / "source")}
    target = shutil.copytree(sources[old], tmp_path / "out")
    (target / "notes.txt").write_text("mine")
    ages = []
    for folder in [*run(save_with_snapshots, sources[new], target), target]:
        state = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
        (age,) = {round(float((state[name] - weight).mean())) for name, weight in saved.weights.items()}
        ages.append(age)
    assert ages == sorted(ages)
    assert (ages[0], ages[-1]) == (0, 1)
    assert set(contents(target)) - {"generation_config.json"} == {*contents(Path(sources[new])), "notes.txt"} - {
        "generation_config.json"
    }


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("has_head", [False, True])
def test_a_tied_head_comes_out_if_it_went_in(checkpoint, tmp_path, has_head, stages):
    saved = checkpoint("llama", True)
    extra = {HEAD: saved.weights[EMBEDDING]} if has_head else {}
    run(save, sharded(saved, tmp_path / "source", extra), tmp_path / "out", ranks=stages, pp=stages)
    assert_exported(weights_in(tmp_path / "out").items(), {**saved.weights, **extra})


def save_sparingly(source, target):
    driver, chunks = loaded(source, tp=2)
    if BRIDGE == "mbridge":
        driver.bridge.save_weights(chunks, target, memory_efficient=True)
    else:
        driver.bridge.save_hf_weights(chunks, target, show_progress=False, distributed_save=True)


@pytest.mark.parametrize("in_shards", [pytest.param(value, marks=NEWEST) for value in (False, True)])
def test_the_options_for_large_models_in_place(checkpoint, tmp_path, in_shards):
    saved, folder = checkpoint("qwen3"), tmp_path / "model"
    sharded(saved, folder) if in_shards else shutil.copytree(saved.path, folder)
    names = set(contents(folder))
    if not matches("<0.4", "megatron-bridge"):
        run(save_sparingly, str(folder), str(folder), ranks=2)
    else:
        run(save, str(folder), folder)
    assert_exported(weights_in(folder).items(), saved.weights)
    assert set(contents(folder)) == names


def save_pretrained(source, target):
    driver, chunks = loaded(source, pp=2)
    return error_of(driver.bridge.save_hf_pretrained, chunks, target, show_progress=False)


def with_tokenizer(saved, folder):
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(shutil.copytree(saved.path, folder))
    return str(folder)


if BRIDGE == "megatron-bridge":

    def test_a_whole_folder_and_a_tokenizer_that_fails_on_one_rank(checkpoint, tmp_path):
        saved, out = checkpoint("llama"), tmp_path / "out"
        source = with_tokenizer(saved, tmp_path / "source")
        assert run(save_pretrained, source, out, ranks=2) == [None, None]
        assert_exported(weights_in(out).items(), saved.weights)
        before = contents(out)
        assert "tokenizer.json" in before
        Path(source, "tokenizer.json").write_text("{")
        assert all("cannot save" in error for error in run(save_pretrained, source, out, ranks=2))
        assert contents(out) == before
