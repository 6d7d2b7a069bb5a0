"""Patches made up for the purpose. tests/core/scan proves the real manifest's claims on the real releases."""

import pytest

from matrix.api_data import changes
from mcompat.engine import Patch, add, alias, alias_module, provide_module, wrap
from mcompat.patches.manifest import PATCHES
from mcompat.scan import api

UTILS = "megatron.core.utils"
IMPORT = f"from {UTILS} import unwrap_model\nunwrap_model(1)"
INIT = "megatron.core.models.gpt.gpt_model:GPTModel.__init__"
CALL = "from megatron.core.models.gpt import GPTModel\nGPTModel(*[], vp_stage=0)"


def patch(*actions, on="", **fields):
    return [Patch("made-up", "", {"megatron-core": on, **fields.pop("when", {})}, actions, **fields)]


def test_an_added_name_is_covered_within_the_range_alone(findings):
    found = findings(IMPORT, patches=patch(add(f"{UTILS}:unwrap_model", print), on=">=0.12"))
    expected = [("0.11.0", "uncovered", ()), ("0.12.3", "covered", ("made-up",)), ("0.13.1", "covered", ("made-up",))]
    assert [(f.release, f.status, f.patches) for f in found] == expected


@pytest.mark.parametrize("fields", [{"opt_in": True}, {"when": {"verl": ""}}])
def test_a_patch_that_may_not_be_on_covers_nothing(verdicts, fields):
    assert verdicts(IMPORT, "0.12", patch(add(f"{UTILS}:unwrap_model", print), **fields)) == [(1, "uncovered")]


def test_a_stand_in_is_limited_where_it_is_imported_and_uncovered_where_it_is_called(verdicts):
    patches = patch(add(f"{UTILS}:unwrap_model", print), refuses=[f"{UTILS}:unwrap_model"])
    assert verdicts(IMPORT, "0.12", patches) == [(1, "limited"), (2, "uncovered")]


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({}, "uncovered"),
        ({"covers": [f"{INIT}(pp_rank)"]}, "uncovered"),
        ({"covers": [f"{INIT}(vp_stage)"]}, "covered"),
        ({"covers": ["megatron.core.models.gpt:GPTModel(vp_stage)"]}, "covered"),
        ({"refuses": [f"{INIT}(vp_stage)"]}, "limited"),
    ],
)
def test_a_wrapper_covers_only_the_keywords_that_it_declares(verdicts, fields, status):
    assert verdicts(CALL, "0.12", patch(wrap(INIT, print), **fields)) == [(2, status)]


def test_a_declared_keyword_follows_the_range_of_the_action_on_its_function(findings):
    actions = wrap(INIT, print, when={"megatron-core": ">=0.12"}), wrap(f"{UTILS}:divide", print)
    found = findings(CALL, patches=patch(*actions, covers=[f"{INIT}(vp_stage)"]))
    assert [(f.release, f.status) for f in found] == [("0.11.0", "uncovered"), ("0.12.3", "covered")]


def test_what_lies_behind_an_alias_is_checked_too(verdicts):
    patches = patch(
        alias(f"{UTILS}:first", "megatron.core.parallel_state:is_pipeline_first_stage"),
        alias_module("megatron.core.old", "megatron.core.transformer"),
        provide_module("megatron.core.new", {"divide": f"{UTILS}:divide"}),
    )
    source = """
        from megatron.core.utils import first
        first(vp_stage=0)
        from megatron.core.old.enums import AttnType
        from megatron.core.old.enums import LayerType
        from megatron.core.new import divide
        from megatron.core.new import multiply
    """
    assert verdicts(source, "0.12", patches) == list(enumerate(["covered", "uncovered"] * 3, 1))


def test_a_fallback_that_the_patch_makes_needless_is_covered(verdicts):
    source = f"try:\n from {UTILS} import unwrap_model\nexcept ImportError:\n from {UTILS} import gone"
    assert verdicts(source, "0.12", patch(add(f"{UTILS}:unwrap_model", print))) == [(2, "guarded"), (4, "covered")]


def test_a_branch_that_only_the_patch_opens_is_checked(verdicts):
    source = (
        "from megatron.core import mpu, utils\nif hasattr(utils, 'unwrap_model'):\n mpu.is_pipeline_last_stage(1, 0)"
    )
    assert verdicts(source, "0.12") == []
    assert verdicts(source, "0.12", patch(add(f"{UTILS}:unwrap_model", print))) == [(3, "uncovered")]


def test_every_target_in_the_manifest_exists_wherever_it_is_in_range():
    assert list(changes.missing_targets(api.load(), PATCHES)) == []


def test_a_target_that_a_release_lacks_is_named():
    patches = patch(wrap(f"{UTILS}:unwrap_model", print), alias(f"{UTILS}:x", "megatron.core.gone:x"), on="==0.13.*")
    assert list(changes.missing_targets(api.load(), patches)) == [
        f"made-up: 0.13.1 has no {UTILS}:unwrap_model",
        "made-up: 0.13.1 has no megatron.core.gone:x",
    ]


@pytest.mark.parametrize(
    ("call", "series", "status"),
    [
        ("transformer.transformer_layer.get_transformer_layer_offset(config, None, 1)", "0.11", "covered"),
        ("transformer.transformer_layer.get_transformer_layer_offset(config, None, pp_rank=1)", "0.12", "covered"),
        ("tokenizers.utils.build_tokenizer.vocab_size_with_padding(size, args)", "0.21", "covered"),
        ("utils.get_batch_on_this_cp_rank(batch, False, group)", "0.16", "limited"),
        ("models.gpt.gpt_layer_specs.get_gpt_decoder_block_spec(config, True, None, False, 0)", "0.11", "uncovered"),
    ],
)
def test_a_call_by_position_is_covered_where_a_patch_takes_that_form(verdicts, call, series, status):
    assert {found for _, found in verdicts(f"from megatron import core\ncore.{call}", series, PATCHES)} == {status}


def test_a_patch_for_the_bridge_covers_its_names_on_its_releases(findings):
    actions = [add("megatron.bridge.peft.utils:create_peft", print)]
    found = findings(
        "from megatron.bridge.peft.utils import create_peft", patches=patch(*actions, when={"megatron-bridge": ">=0.3"})
    )
    assert [finding.status for finding in found] == ["uncovered", "covered", "covered"]
