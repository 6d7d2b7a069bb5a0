"""The patches that concern a checkpoint's files, on plain tensors."""

import contextlib
import dataclasses
import os
import pickle
import tempfile
from pathlib import Path

import pytest
import torch

from mcompat.cli import main
from mcompat.errors import UnsupportedError, UsageError
from mcompat.versions import matches
from tests.checkpoints import job, published
from tests.checkpoints.payload import MakesAFolder
from tests.support import models
from tests.support.examples import example
from tests.support.processes import patched, stock

VALUES = torch.arange(6.0).view(2, 3)


def sharded(key, tensor, flat=False):
    from megatron.core.dist_checkpointing import ShardedTensor

    if flat:
        return ShardedTensor.from_rank_offsets_flat(key, tensor.flatten(), tensor.shape, flattened_range=slice(0, 6))
    return ShardedTensor.from_rank_offsets(key, tensor)


def save(folder, key="w", flat=False, common=None, **options):
    from megatron.core import dist_checkpointing

    folder.mkdir(exist_ok=True)
    with job.forking():
        dist_checkpointing.save({"w": sharded(key, VALUES, flat), "step": 7, **(common or {})}, str(folder), **options)


def load(folder, key="w", flat=False, **options):
    from megatron.core import dist_checkpointing

    return dist_checkpointing.load({"w": sharded(key, torch.zeros(2, 3), flat)}, str(folder), **options)


def test_weights_and_common_state_come_back(tmp_path):
    patched(save, tmp_path)
    for run in (patched, stock):
        state = run(load, tmp_path)
        assert state.keys() == {"w", "step"}
        assert torch.equal(state["w"], VALUES)
        assert state["step"] == 7


@pytest.mark.core("<0.13")
def test_unpatched_saving_depends_on_torch(tmp_path):
    with pytest.raises(RuntimeError, match="_write_item") if matches(">=2.8", "torch") else contextlib.nullcontext():
        stock(save, tmp_path)


def save_with_a_validator_that_answers(folder, answer):
    from torch.distributed.checkpoint import default_planner

    default_planner._validate_global_plan = lambda plan, metadata: answer
    save(folder)


@pytest.mark.core("<0.21")
def test_a_frameworks_own_plan_validator_may_answer_with_a_bool(tmp_path):
    with pytest.raises(BaseException, match="Failed to validate global plan"):
        patched(save_with_a_validator_that_answers, tmp_path / "rejected", False)
    patched(save_with_a_validator_that_answers, tmp_path / "accepted", True)
    assert torch.equal(patched(load, tmp_path / "accepted")["w"], VALUES)
    if matches(">=2.13", "torch"):
        with pytest.raises(BaseException, match="can only join an iterable"):
            stock(save_with_a_validator_that_answers, tmp_path / "unpatched", True)


def owners_of_shards():
    from megatron.core.dist_checkpointing.exchange_utils import determine_main_replica_uniform_distribution

    rank = torch.distributed.get_rank()
    state = {key: sharded(key, torch.zeros(rows, 3)) for key, rows in (("small", 1), ("big", 4))}
    state = {key: dataclasses.replace(shard, replica_id=rank) for key, shard in state.items()}
    plan = determine_main_replica_uniform_distribution(state, torch.distributed.group.WORLD)
    return {shard[0]: rank for shard, rank in plan.main_rank_for_shard.items()}


@pytest.mark.core("<0.16")
def test_a_fully_parallel_save_deals_out_shards_by_size():
    assert patched(owners_of_shards, ranks=2) == [{"big": 0, "small": 1}] * 2
    if matches(">=2", "numpy"):
        with pytest.raises(AttributeError, match="product"):
            stock(owners_of_shards, ranks=2)


def flattened_round_trip_as_on_torch_2_9(folder):
    import numpy
    from torch.distributed.checkpoint import FileSystemWriter

    numpy.product = numpy.prod
    finish = FileSystemWriter.finish
    FileSystemWriter.finish = lambda self, metadata, results: finish(self, dataclasses.replace(metadata), results)
    save(folder, flat=True)
    index = pickle.loads((folder / ".metadata").read_bytes())
    return load(folder, flat=True)["w"].tolist(), type(index) is torch.distributed.checkpoint.Metadata


@pytest.mark.core("<0.15")
def test_shape_records_survive_a_torch_that_copies_the_index(tmp_path):
    assert patched(flattened_round_trip_as_on_torch_2_9, tmp_path) == ([0, 1, 2, 3, 4, 5], True)


@pytest.mark.core(">=0.13,<0.15")
def test_unpatched_the_shape_records_are_lost(tmp_path):
    with pytest.raises(AttributeError, match="mcore_data"):
        stock(flattened_round_trip_as_on_torch_2_9, tmp_path)


def drop_shape_records(folder):
    from megatron.core.dist_checkpointing.strategies import torch as _  # noqa: F401  (the index names its classes)

    index = dataclasses.replace(pickle.loads((folder / ".metadata").read_bytes()))
    (folder / ".metadata").write_bytes(pickle.dumps(index))


def test_a_checkpoint_that_has_lost_its_shape_records_resumes(tmp_path):
    folder, expected = published.unpack("0.13.1-flattened", tmp_path)
    stock(drop_shape_records, folder)
    assert published.digest(patched(job.resumed, job.Job(tied=True), folder)["before"]) == expected["digest"]


@pytest.mark.parametrize(
    ("written_as", "symptom"),
    [
        pytest.param("0.15", "MCoreMetadata", marks=pytest.mark.core("<0.15")),
        pytest.param("0.19", r"common\.pt|'str' object has no attribute", marks=pytest.mark.core("<0.19")),
    ],
)
def test_a_newer_container_loads(written_as, symptom, tmp_path):
    patched(save, tmp_path)
    newer = tmp_path.with_name(tmp_path.name + "-newer")
    assert main(["checkpoint", "convert", str(tmp_path), str(newer), "--to", written_as]) == 0
    state = patched(load, newer, strict="raise_all")
    assert torch.equal(state["w"], VALUES)
    assert state["step"] == 7
    with pytest.raises(Exception, match=symptom):
        stock(load, newer)


def with_common_file(folder, **common):
    patched(save, folder)
    torch.save(common, folder / "common.pt")


def load_and_compare_allow_list(folder):
    before = set(torch.serialization.get_safe_globals())
    state = load(folder)
    return state["cls"].__name__, float(state["loss"]), set(torch.serialization.get_safe_globals()) == before


@pytest.mark.core(">=0.14")
def test_harmless_types_are_allowed_for_the_moment(tmp_path):
    import numpy

    with_common_file(tmp_path, cls=torch.optim.AdamW, loss=numpy.float64(0.5))
    assert patched(load_and_compare_allow_list, tmp_path) == ("AdamW", 0.5, True)
    with pytest.raises(pickle.UnpicklingError, match="Weights only load failed"):
        stock(load, tmp_path)


@pytest.mark.core(">=0.14")
def test_weights_only_stays_on_for_the_common_file(tmp_path):
    with_common_file(tmp_path, cls=torch.optim.AdamW, code=MakesAFolder(tmp_path / "ran"))
    with pytest.raises(pickle.UnpicklingError, match="mkdir"):
        patched(load, tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.core("<0.19")
def test_weights_only_is_on_for_embedded_common_state(tmp_path):
    with_common_file(tmp_path / "old", code=MakesAFolder(tmp_path / "ran"))
    arguments = [str(tmp_path / "old"), str(tmp_path / "new"), "--to", "0.19", "--allow", "posix.mkdir"]
    assert main(["checkpoint", "convert", *arguments]) == 0
    with pytest.raises(UnsupportedError, match=r"posix\.mkdir"):
        patched(load, tmp_path / "new")
    assert not (tmp_path / "ran").exists()


def test_a_norm_is_found_under_its_fused_name(tmp_path):
    patched(save, tmp_path, "decoder.layers.pre_mlp_layernorm.weight")
    fused = "decoder.layers.mlp.linear_fc1.layer_norm_weight"
    assert torch.equal(patched(load, tmp_path, fused)["w"], VALUES)
    with pytest.raises(BaseException, match="layer_norm_weight"):
        stock(load, tmp_path, fused)


def test_a_key_that_is_really_missing_is_still_an_error(tmp_path):
    patched(save, tmp_path)
    with pytest.raises(BaseException, match="absent from model not in state dict"):
        patched(load, tmp_path, "absent")


@example("checkpoint-remove-tensors")
def keys_after_removing_some():
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy

    strategy = TorchDistSaveShardedStrategy("torch_dist", 1, thread_count=2, separation_hint="moment")
    with tempfile.TemporaryDirectory() as folder:
        save(Path(folder), common={"moment": sharded("moment", VALUES)}, sharded_strategy=strategy)
        dist_checkpointing.remove_sharded_tensors(folder, "moment")
        left = sorted(dist_checkpointing.load_tensors_metadata(folder))
        return left, [path.name for path in Path(folder).glob("moment*")], load(folder)["w"].tolist()


@pytest.mark.core("<0.20")  # which puts tensors in files of their own only in an asynchronous save
def test_sharded_tensors_can_be_removed():
    assert patched(keys_after_removing_some) == (["w"], [], VALUES.tolist())
    if matches(">=0.13,<0.19") and matches(">=2.9", "torch"):
        with pytest.raises(AttributeError, match=r"metadata_path|remove_sharded_tensors"):
            stock(keys_after_removing_some)


@example("checkpoint-default-metadata", False)
def shapes_without_metadata(te):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec

    models.initialize()
    config = models.config(num_moe_experts=2, moe_shared_expert_intermediate_size=8, moe_grouped_gemm=te)
    model = models.gpt(config, get_gpt_layer_with_transformer_engine_spec(2, True) if te else None)
    parts = {name: module for name, module in model.named_modules() if hasattr(module, "sharded_state_dict")}
    states = {name: module.sharded_state_dict() for name, module in parts.items()}
    return states["decoder.layers.0.self_attention.linear_qkv"]["weight"].global_shape, len(states) > 20


@pytest.mark.core(">=0.16")
def test_every_part_of_a_model_gives_its_state_without_metadata():
    assert patched(shapes_without_metadata, False) == patched(shapes_without_metadata, True) == ((48, 16), True)
    with pytest.raises(TypeError, match="not subscriptable"):
        stock(shapes_without_metadata, False)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-40])


@pytest.mark.parametrize(
    ("spoil", "pattern", "message"),
    [
        (truncate, "*.distcp", r"\.distcp is truncated"),
        (os.remove, "*.distcp", r"\.distcp is missing"),
        (truncate, ".metadata", r"\.metadata is damaged"),
        (os.remove, ".metadata", r"\.metadata is missing"),
        (os.remove, "metadata.json", r"metadata\.json is missing"),
        pytest.param(os.remove, "common.pt", r"common\.pt is missing", marks=pytest.mark.core("<0.19")),
        pytest.param(truncate, "common.pt", r"common\.pt is truncated", marks=pytest.mark.core("<0.19")),
    ],
)
@pytest.mark.ci("0.11", "0.16", "0.19", "0.21")
def test_a_damaged_file_is_named(spoil, pattern, message, tmp_path):
    patched(save, tmp_path)
    for path in tmp_path.glob(pattern):
        spoil(path)
    with pytest.raises(UsageError, match=message):
        patched(load, tmp_path)


def content_metadata_round_trip(folder, metadata):
    from megatron.core import dist_checkpointing

    save(folder, content_metadata=metadata)
    return dist_checkpointing.load_content_metadata(str(folder))


def test_content_metadata_names_the_format_that_was_written(tmp_path):
    asked = {"distrib_optim_sharding_type": "fully_reshardable" if matches("<0.16") else "fully_sharded_model_space"}
    written = "fully_sharded_model_space" if matches("<0.15") else "fully_reshardable"
    recorded = patched(content_metadata_round_trip, tmp_path, {**asked, "mine": 1})
    assert recorded == {"distrib_optim_sharding_type": written, "mine": 1}


@pytest.mark.core("<0.13")
def test_content_metadata_is_added_and_a_key_that_would_be_ignored_is_refused(tmp_path):
    with pytest.raises(TypeError, match="content_metadata"):
        stock(content_metadata_round_trip, tmp_path, {})
    with pytest.raises(UnsupportedError, match="singleton_local_shards"):
        patched(content_metadata_round_trip, tmp_path, {"singleton_local_shards": True})
