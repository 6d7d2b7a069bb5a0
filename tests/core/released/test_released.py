"""What 0.1.0 offered still works, and what it stored still opens. record.py made the files with that release."""

import dataclasses
import io
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch

import mcompat
from mcompat.engine.selection import parse_ids
from mcompat.patches.manifest import PATCHES
from tests.core.released import record
from tests.support.processes import fresh, patched

pytestmark = pytest.mark.ci("0.11", "0.21")

STORED = Path(__file__).with_name("stored")
FACTS = json.loads((STORED / "facts.json").read_text())
HELD_INSIDE_OBJECTS = (
    "mcompat.runtime.partial_spec:PartialSpec",
    "mcompat.runtime.value_head:ValueHead",
    "mcompat.runtime.param_groups:OverridesAsCondition",
    "mcompat.runtime.checkpoint.request:Request",
    "mcompat.runtime.bridges.local_layers:CausalAttention",
    "mcompat.runtime.bridges.local_layers:block_spec",
)


@pytest.fixture
def checkpoint(tmp_path):
    shutil.unpack_archive(STORED / "checkpoint.tar.xz", tmp_path, filter="data")
    return str(tmp_path)


def test_names_arguments_options_and_json_fields(checkpoint):
    assert set(FACTS["surface"]) - set(patched(record.surface, STORED, checkpoint)) == set()


def test_every_patch_id_is_accepted():
    ids = [patch["id"] for patch in json.loads((STORED / "doctor.json").read_text())["patches"]]
    assert len(ids) > 130
    assert parse_ids(ids, PATCHES, "0.1.0; list an old id in the `formerly` of its successor") <= {
        p.id for p in PATCHES
    }


def states_under_the_variables():
    from mcompat import _startup  # noqa: F401  (what MCOMPAT_AUTO makes Python import)
    from mcompat._api import ENGINE

    return {status.id: status.state for status in mcompat.status()}, ENGINE.selection.must_succeed("vp-stage")


def test_every_variable_has_its_effect():
    env = {"AUTO": "1", "DEVICE": "cpu", "STRICT": "1", "DISABLE": "pp-rank", "ENABLE": "timers-no-sync"}
    states, strict = fresh(states_under_the_variables, env={f"MCOMPAT_{name}": value for name, value in env.items()})
    ids = ("cpu-device", "pp-rank", "timers-no-sync", "rotary-keywords")
    assert ([states[id_] for id_ in ids], strict) == (["applied", "disabled", "pending", "pending"], True)


def names_that_do_not_unpickle():
    lost = []
    for name in (*FACTS["pickled_names"], *HELD_INSIDE_OBJECTS):
        try:
            pickle.Unpickler(io.BytesIO()).find_class(*name.split(":"))
        except (AttributeError, ImportError):
            lost.append(name)
    return lost


def test_every_class_and_function_unpickles_under_its_old_name():
    assert patched(names_that_do_not_unpickle) == []


def check_objects():
    loaded = pickle.loads((STORED / "objects.pickle").read_bytes())
    config, status = loaded["config"], loaded["status"]
    assert dataclasses.asdict(config)["moe_router_dtype"] == "fp64"
    assert config.activation_func(torch.tensor([-1.0, 3.0])).tolist() == [0, 9]
    assert (loaded["layer_type"].name, loaded["key"].name) == ("decoder", "*.bias")
    assert (loaded["context"].max_batch_size, loaded["context"].max_sequence_length) == (2, 8)
    assert loaded["head"] is type(record.critic().output_layer)
    assert status == mcompat.PatchStatus("vp-stage", "applied", "why", True)
    assert (loaded["installed"].version, type(loaded["error"])) == ("0.11.0", mcompat.UnsupportedError)


@pytest.mark.core("<0.12")  # the pickle holds that release's own classes too
def test_pickled_objects():
    patched(check_objects)


def loaded_critic(checkpoint):
    from megatron.core import dist_checkpointing

    model = record.critic()
    mcompat.load_value_head(model, STORED / "value_head.pt")
    assert torch.equal(model.output_layer.value_weight[0], record.HEAD)
    model = record.critic()
    loaded = dist_checkpointing.load({"model": model.sharded_state_dict()}, checkpoint)
    model.load_state_dict(loaded["model"])
    return loaded["iteration"], record.values(model)


def test_a_value_head_and_a_checkpoint(checkpoint):
    assert patched(loaded_critic, checkpoint) == (7, pytest.approx(FACTS["values"], abs=1e-5))


def test_a_saved_doctor_report_compares_with_a_new_one(tmp_path):
    (tmp_path / "new.json").write_text(record.printed("doctor", "--json"))
    compared = json.loads(
        record.printed("doctor", "--compare", STORED / "doctor.json", tmp_path / "new.json", "--json")
    )
    changes = {(each["section"], each["name"]): (each["a"], each["b"]) for each in compared["differences"]}
    assert changes["patches", "cpu-device"] == ("pending", "disabled")
