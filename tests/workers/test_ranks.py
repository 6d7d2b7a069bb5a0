import os
import socket
import sys

import pytest
import torch

import mcompat
from tests.support.processes import fresh, patched

ROTARY = "megatron.core.models.common.embeddings.rotary_pos_embedding"


def verdict(group=None):
    try:
        return mcompat.check_ranks(group)
    except mcompat.MCompatError as error:
        return f"{type(error).__name__}: {error}"


def rotary_patch():
    from mcompat.patches.manifest import PATCHES

    return next(p.id for p in PATCHES for a in p.actions if a.target.startswith(f"{ROTARY}:RotaryEmbedding.forward"))


def with_settings(settings):
    """`settings` maps a rank to its environment; a rank that it leaves out never turns mcompat on."""
    rank = torch.distributed.get_rank()
    socket.gethostname = lambda: f"node{rank // 3}"
    if rank in settings:
        import mcompat.auto  # noqa: F401

        os.environ.update(settings[rank])
    return verdict()


def test_ranks_that_are_not_patched_are_named_with_their_hosts():
    verdicts = fresh(with_settings, {0: {}, 1: {}, 2: {}, 4: {}}, ranks=6)
    assert len(set(verdicts)) == 1
    assert verdicts[0].splitlines()[:2] == [
        "PatchError: the ranks do not run the same code:",
        "  mcompat: active on ranks 0-2, 4 (node0, node1); inactive on ranks 3, 5 (node1)",
    ]
    assert "MCOMPAT_AUTO=1" in verdicts[0]


def test_ranks_that_all_missed_the_patches_do_not_pass_as_agreeing():
    assert all("not turned on in any rank" in text for text in fresh(with_settings, {}, ranks=2))


def test_patches_that_are_off_everywhere_by_choice_pass():
    off = {"MCOMPAT_DISABLE": "all"}
    assert fresh(with_settings, {0: off, 1: off}, ranks=2) == [None, None]


def test_a_patch_that_is_off_on_one_rank_is_found_before_megatron_is_imported():
    id_ = rotary_patch()
    for text in fresh(with_settings, {0: {}, 1: {"MCOMPAT_DISABLE": id_}}, ranks=2):
        assert text.splitlines()[1:] == [f"  patch {id_}: pending on rank 0; disabled on rank 1"]


def test_a_rank_that_cannot_read_its_state_leaves_no_other_waiting():
    for text in fresh(with_settings, {0: {}, 1: {"MCOMPAT_STRICT": "maybe"}}, ranks=2):
        assert "MCOMPAT_STRICT='maybe' is not understood; use 1 or 0" in text and text.endswith("on rank 1")


def only_the_last_stage_imports():
    os.environ["MCOMPAT_DEVICE"] = "cpu"
    mcompat.apply()
    if torch.distributed.get_rank() == 1:
        __import__(ROTARY)
    return verdict(), next(status.state for status in mcompat.status() if status.id == rotary_patch())


def test_ranks_that_imported_different_modules_agree():
    assert fresh(only_the_last_stage_imports, ranks=2) == [(None, "pending"), (None, "applied")]


def replaced_on_one_rank():
    if torch.distributed.get_rank() == 1:
        sys.modules[ROTARY].RotaryEmbedding.forward = lambda self, max_seq_len: None
    return verdict()


def test_a_patch_that_other_code_replaced_on_one_rank_is_found():
    for text in patched(replaced_on_one_rank, ranks=2):
        assert rotary_patch() in text
        assert "applied on rank 0; replaced on rank 1" in text


def with_a_checkout_on_rank_two(checkout):
    if torch.distributed.get_rank() == 2:
        sys.path.insert(0, checkout)
    mcompat.apply()
    groups = [torch.distributed.new_group(ranks) for ranks in ([0, 1], [1, 2])]
    return [verdict(group) for group in groups]


def test_versions_are_compared_within_the_group_and_ranks_keep_their_global_numbers(tmp_path):
    core = tmp_path / "megatron" / "core"
    core.mkdir(parents=True)
    (core / "__init__.py").touch()
    (core / "package_info.py").write_text("MAJOR = 0\nMINOR = 13\nPATCH = 1\n")
    first, second, third = fresh(with_a_checkout_on_rank_two, str(tmp_path), ranks=3)

    assert first[0] is second[0] is None
    assert "  megatron-core: 0.16.1 on rank 1; 0.13.1 on rank 2\n" in second[1]
    assert third[1] == second[1]
    assert first[1] == "UsageError: rank 0 called mcompat.check_ranks() with a group that it is not in"


def test_it_needs_a_process_group():
    with pytest.raises(mcompat.UsageError, match="init_process_group"):
        mcompat.check_ranks()
