"""Both commands name what is wrong, run nothing, and leave nothing behind."""

import json
import os
import pickle

import pytest
import torch

from mcompat.distcp import archive, pickles, summary
from mcompat.distcp.stored import Checkpoint
from tests.checkpoints.payload import MakesAFolder


@pytest.fixture(params=["inspect", "convert"])
def either(request, command, tmp_path):
    def run(folder, *options):
        if request.param == "inspect":
            return command("inspect", folder, *options)
        code, text = command("convert", folder, tmp_path / "copy", "--to", "0.21", *options)
        assert code == 0 or not list(tmp_path.glob("*copy*"))
        return code, text

    return run


@pytest.mark.parametrize("name", ["__1_0.distcp", ".metadata", "common.pt", "metadata.json"])
@pytest.mark.parametrize("fault", ["missing", "truncated", "empty"])
def test_a_damaged_file_is_named(either, source, name, fault):
    if fault == "missing":
        (source / name).unlink()
    else:
        os.truncate(source / name, (source / name).stat().st_size // 2 if fault == "truncated" else 0)
    code, text = either(source)
    assert code == 2
    assert str(source / name) in text


def test_an_unknown_backend_is_named(either, source):
    (source / "metadata.json").write_text(json.dumps({"sharded_backend": "zarr"}))
    code, text = either(source)
    assert code == 1
    assert "'zarr'" in text


def test_an_unknown_optimizer_format_is_named(either, source):
    torch.save({"optimizer": {"param_state_sharding_type": "by_moonlight"}}, source / "common.pt")
    code, text = either(source)
    assert code == 1
    assert "unknown format 'by_moonlight'" in text


def overwrite(extent, data):
    with open(extent.path, "r+b") as file:
        file.seek(extent.offset)
        file.write(data)


def test_a_shard_of_zeros_is_named(either, source):
    shard = source / "__1_0.distcp"
    shard.write_bytes(bytes(shard.stat().st_size))
    code, text = either(source)
    assert code == 2
    assert f"{shard}" in text


def flip_a_bit(source, key):
    saved = archive.read(Checkpoint(source).tensors[key].chunks[0].extent)
    elements = saved.tensor_bytes(saved.value)
    overwrite(elements, bytes([elements.read()[0] ^ 1]))


@pytest.mark.parametrize("key", ["output_layer.weight", "optimizer.state.exp_avg.output_layer.weight"])
def test_one_wrong_bit_is_found_in_a_tensor_that_is_copied_or_rewritten(either, source, key):
    flip_a_bit(source, key)
    code, text = either(source)
    assert code == 2
    assert f"is damaged, where it holds {key}: Bad CRC" in text


def test_a_large_checkpoint_is_read_only_on_request_and_inspect_says_so(command, source, monkeypatch):
    monkeypatch.setattr(summary, "_ALWAYS_READ", 1000)
    flip_a_bit(source, "output_layer.weight")
    code, text = command("inspect", source)
    assert code == 0
    assert "not checked      the tensors' bytes; --checksums reads them all" in text
    assert command("inspect", source, "--checksums")[0] == 2
    extent = Checkpoint(source).tensors["output_layer.weight"].chunks[0].extent
    overwrite(extent, bytes(extent.length // 2))
    assert command("inspect", source)[0] == 2


def test_a_record_saved_without_checksums_passes_and_is_mentioned(either, source):
    torch.serialization.set_crc32_options(False)
    torch.save({"iteration": 2}, source / "common.pt")
    torch.serialization.set_crc32_options(True)
    code, text = either(source)
    assert code == 0
    assert "1 records that were saved without checksums" in text


def test_an_index_may_not_point_outside_its_folder(either, source):
    index = Checkpoint(source).index
    next(iter(index.state["storage_data"].values())).state["relative_path"] = "../expected.json"
    (source / ".metadata").write_bytes(pickles.dumps(index, 4))
    code, text = either(source)
    assert code == 2
    assert "../expected.json" in text


def test_code_in_the_common_state_is_refused_and_never_runs_even_if_allowed(either, source, tmp_path):
    torch.save({"hook": MakesAFolder(tmp_path / "ran")}, source / "common.pt")
    code, text = either(source)
    assert code == 1
    assert "posix.mkdir" in text
    assert either(source, "--allow", "posix.mkdir")[0] == 0
    assert not (tmp_path / "ran").exists()
    torch.load(source / "common.pt", weights_only=False)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("whole", [True, False], ids=["in-place-of-it", "inside-it"])
def test_code_in_the_index_is_refused_and_never_runs(either, source, tmp_path, whole):
    data = pickle.dumps(MakesAFolder(tmp_path / "ran"))
    if not whole:
        index = Checkpoint(source).index
        index.state["planner_data"] = MakesAFolder(tmp_path / "ran")
        data = pickles.dumps(index, 4)
    (source / ".metadata").write_bytes(data)
    code, text = either(source)
    assert code != 0
    assert "posix.mkdir" in text
    assert not (tmp_path / "ran").exists()
