"""`_extra_state`: an empty one is never needed, and FP8 scales are never dropped unannounced."""

import pickle
import warnings

import pytest
import torch

from mcompat.distcp.extra_state import cut_in
from mcompat.patches.te.impl import expert_scales
from tests.checkpoints import job
from tests.checkpoints.payload import MakesAFolder
from tests.support.processes import patched, stock

EMPTY = torch.empty(0, dtype=torch.uint8)
SCALES = torch.tensor(list(pickle.dumps({"scale_fwd": [2.0], "extra_fp8_variables": {}})), dtype=torch.uint8)
OTHER = torch.ones(3)
ABSENT = "absent"


def state(extra):
    from megatron.core.dist_checkpointing import ShardedTensor
    from megatron.core.dist_checkpointing.mapping import ShardedObject

    entries = {"weight": ShardedTensor.from_rank_offsets("attention.linear.weight", torch.ones(2))}
    if not isinstance(extra, str):
        entries["extra"] = ShardedObject("attention.core._extra_state", extra, (1,), (0,))
    return entries


def round_trip(folder, saved, asked, **options):
    from megatron.core import dist_checkpointing

    with job.forking():
        dist_checkpointing.save(state(saved), str(folder))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loaded = dist_checkpointing.load(state(asked), str(folder), **options).get("extra", ABSENT)
    said = [str(warning.message) for warning in caught if "FP8 scales" in str(warning.message)]
    return loaded.tolist() if torch.is_tensor(loaded) else loaded, len(said)


def each_emptiness(root):
    pairs = [(ABSENT, None), (ABSENT, EMPTY), (None, EMPTY), (EMPTY, None), (EMPTY, ABSENT), (None, ABSENT)]
    results = []
    for index, pair in enumerate(pairs):
        (root / str(index)).mkdir()
        results.append(round_trip(root / str(index), *pair, strict="raise_all"))
    return results


@pytest.mark.ci("0.11", "0.14", "0.21")
def test_each_module_gets_emptiness_as_it_spells_it_even_when_strict(tmp_path):
    assert patched(each_emptiness, tmp_path) == [(None, 0), ([], 0), ([], 0), (None, 0), (ABSENT, 0), (ABSENT, 0)]


def test_an_absent_empty_state_is_not_needed(tmp_path):
    assert patched(round_trip, tmp_path, ABSENT, EMPTY) == ([], 0)


@pytest.mark.ci("0.14", "0.21")
@pytest.mark.parametrize(
    ("saved", "asked", "expected"),
    [
        (SCALES, EMPTY, (SCALES.tolist(), 0)),
        (ABSENT, SCALES, (SCALES.tolist(), 0)),
        (SCALES, ABSENT, (ABSENT, 1)),
        (SCALES, None, (SCALES.tolist(), 1)),
    ],
    ids=["loaded", "kept", "not-asked-for", "ignored-by-the-layer"],
)
def test_scales_arrive_or_their_loss_is_announced(saved, asked, expected, tmp_path):
    assert patched(round_trip, tmp_path, saved, asked) == expected


@pytest.mark.ci("0.16")
def test_any_other_absent_state_is_still_an_error(tmp_path):
    with pytest.raises(BaseException, match=r"attention\.core\._extra_state"):
        patched(round_trip, tmp_path, ABSENT, OTHER)


def experts_round_trip(folder, held):
    """The scales of a rank with two experts, for one that holds `held` of them."""
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.mapping import ShardedObject

    def pieces(data, count):
        shards = [ShardedObject("experts.linear_fc1._extra_state", data, (2,), (index,)) for index in range(count)]
        return {f"linear_fc1._extra_state{index or ''}": shard for index, shard in enumerate(shards)}

    marked = torch.tensor(list(pickle.dumps({"scale_fwd": [2.0], cut_in(2): True})), dtype=torch.uint8)
    with job.forking():
        dist_checkpointing.save(pieces(marked, 2), str(folder))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loaded = dist_checkpointing.load(pieces(EMPTY, held), str(folder), validate_access_integrity=False)
    return [bool(len(loaded[name])) for name in pieces(None, held)], sum("FP8" in str(w.message) for w in caught)


@pytest.mark.ci("0.14", "0.21")
@pytest.mark.parametrize(("held", "expected"), [(2, ([True, True], 0)), (1, ([False], 1))])
def test_experts_scales_load_only_into_as_many_experts(held, expected, tmp_path):
    assert patched(experts_round_trip, tmp_path, held) == expected


def test_experts_scales_are_cut_as_later_releases_cut_them():
    history, settings = torch.arange(12.0).view(2, 6), {"num_gemms": 2}
    whole = {"scale_fwd": torch.arange(6.0), "amax_history_fwd": history, "extra_fp8_variables": settings}
    pieces = expert_scales.cut(whole, 2)
    assert pieces[1]["scale_fwd"].tolist() == [1, 3, 5]
    assert pieces[1]["amax_history_fwd"].tolist() == [[1, 3, 5], [7, 9, 11]]
    assert pieces[1]["extra_fp8_variables"] == {"num_gemms": 1}
    torch.testing.assert_close(expert_scales.join(pieces), whole)


def unpickle_as_0_17_pickles(path, folder_to_make=None):
    value = MakesAFolder(folder_to_make) if folder_to_make else OTHER
    torch.save(value, path, _use_new_zipfile_serialization=False)
    call = b"cmegatron.core.safe_globals\nsafe_load_from_bytes\n(" + pickle.dumps(path.read_bytes(), 3)[2:-1] + b"tR."
    return pickle.loads(call)


def test_the_function_that_fp8_state_names_reads_tensors_and_nothing_else(tmp_path):
    assert torch.equal(patched(unpickle_as_0_17_pickles, tmp_path / "bytes"), OTHER)
    with pytest.raises(pickle.UnpicklingError, match="mkdir"):
        patched(unpickle_as_0_17_pickles, tmp_path / "bytes", tmp_path / "ran")
    assert not (tmp_path / "ran").exists()


@pytest.mark.core("<0.17")
def test_unpatched_it_is_missing(tmp_path):
    with pytest.raises((AttributeError, ModuleNotFoundError), match=r"safe_(load_from_bytes|globals)"):
        stock(unpickle_as_0_17_pickles, tmp_path / "bytes")
