"""Both commands name what is wrong, run nothing, and leave nothing behind."""

import json
import os
import pickle

import pytest
import torch

from mcompat.distcp import pickles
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


def test_a_folder_of_checkpoints_gets_a_hint(either, source):
    code, text = either(source.parent)
    assert code == 2
    assert f"did you mean {source}?" in text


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
