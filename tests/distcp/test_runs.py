"""Both commands, given the folder of a run."""

import json
import shutil

import pytest

TRACKER = "latest_checkpointed_iteration.txt"
ATTEMPT = "v{}-20260101-120000"


@pytest.fixture
def run(source, tmp_path):
    def make(folders, trackers):
        for folder in folders:
            shutil.copytree(source, tmp_path / "run" / folder)
        for folder, text in trackers.items():
            (tmp_path / "run" / folder).mkdir(parents=True, exist_ok=True)
            (tmp_path / "run" / folder / TRACKER).write_bytes(text.encode())
        return tmp_path / "run"

    return make


# The first folder is the one to find.
LAYOUTS = {
    "megatron-bridge": (["checkpoints/iter_0000009", "checkpoints/iter_0000010"], {"checkpoints": "9"}),
    "typed-by-hand": (["iter_0000009", "iter_0000010"], {".": "\ufeff 9\r\n"}),
    "release": (["release", "iter_0000010"], {".": "release\n"}),
    "verl": (["global_step_9/actor/dist_ckpt", "global_step_10/actor/dist_ckpt"], {".": "9"}),
    "verl-untracked": (["global_step_10/actor/dist_ckpt", "global_step_9/actor/dist_ckpt"], {}),
    "ms-swift": (
        [f"{ATTEMPT.format(n)}/checkpoint-{step}/iter_{step:07}" for n, step in ((10, 100), (10, 20), (9, 500))],
        {f"{ATTEMPT.format(10)}/checkpoint-100": "100"},
    ),
    "roll": (
        [f"actor_train-0/checkpoint-{step}/iter_0000001/dist_optimizer" for step in (100, 20)],
        {"actor_train-0/checkpoint-100": "1"},
    ),
}


@pytest.mark.parametrize(("folders", "trackers"), LAYOUTS.values(), ids=LAYOUTS)
def test_the_latest_step_is_found(command, run, folders, trackers, tmp_path):
    root = run(folders, trackers)
    assert json.loads(command("inspect", root, "--json")[1])["path"] == str(root / folders[0])
    code, text = command("convert", root, tmp_path / "copy", "--to", "0.14")
    assert code == 0
    assert f"from {root / folders[0]}\n" in text


def test_all_of_a_step_are_inspected_and_one_must_be_named_for_converting(command, run, tmp_path):
    folders = ["global_step_3/actor/optimizer/dist_ckpt", "global_step_3/critic/dist_ckpt"]
    root = run(folders, {".": "3"})
    assert [one["path"] for one in json.loads(command("inspect", root, "--json")[1])] == [
        str(root / f) for f in folders
    ]
    code, text = command("convert", root, tmp_path / "copy", "--to", "0.14")
    assert code == 2
    assert all(str(root / folder) in text for folder in folders)


@pytest.mark.parametrize(
    ("tracker", "message"), [("7", "names the step 7"), ("", "holds ''"), ("latest", "holds 'latest'")]
)
def test_a_tracker_that_leads_nowhere_is_named(command, run, tracker, message):
    code, text = command("inspect", run(["iter_0000009"], {".": tracker}))
    assert code == 2
    assert TRACKER in text
    assert message in text


def test_an_earlier_step_does_not_stand_in_for_an_empty_or_unfinished_one(command, run):
    root = run(["iter_0000009", "iter_0000010"], {})
    (root / "iter_0000010/metadata.json").unlink()
    assert "its save was cut off" in command("inspect", root)[1]
    (root / "iter_0000011").mkdir()
    (root / "iter_0000011/loop").symlink_to(root)
    assert "iter_0000011, the latest step, holds no distributed checkpoint" in command("inspect", root)[1]
