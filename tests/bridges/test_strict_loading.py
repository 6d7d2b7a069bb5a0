"""No parameter goes unloaded unless the user has said that it may."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

import mcompat
from tests.bridges.drivers import (
    BRIDGE,
    Driver,
    as_list,
    assert_exported,
    assert_round_trip,
    distance,
    error_of,
    export,
    logits,
    round_trip,
    run,
    run_without,
    start,
)
from tests.bridges.tiers import EACH_BRIDGE

pytestmark = EACH_BRIDGE

PATCH = f"{BRIDGE}-strict-loading"
DOWN = "model.layers.1.mlp.down_proj.weight"


def add_gates(chunks, **_):
    for layer in as_list(chunks)[0].decoder.layers:
        layer.gate = torch.nn.Linear(2, 1, bias=False)
    return chunks


def with_gates(checkpoint, *declared, **layout):
    if declared:
        mcompat.declare_unmapped(*declared)
    return round_trip(checkpoint, add_gates, **layout)


def test_symptom_of_a_parameter_with_no_mapping(checkpoint):
    with pytest.raises(Exception, match=r"'NoneType' object|Unsupported parameter name|No mapping found") as raised:
        run_without(PATCH, with_gates, checkpoint("qwen3"))
    assert "declare_unmapped" not in str(raised.value)


def test_every_rank_names_every_undeclared_parameter(checkpoint):
    first, last = run(error_of, with_gates, checkpoint("qwen3"), pp=2, ranks=2)
    assert first == last
    for expected in ("UsageError", "layers.0.gate.weight", "layers.1.gate.weight", "mcompat.declare_unmapped("):
        assert expected in first


def test_a_declaration_goes_by_the_global_name(checkpoint):
    for error in run(error_of, with_gates, checkpoint("qwen3"), "decoder.layers.0.gate.weight", pp=2, ranks=2):
        assert "layers.1.gate.weight" in error
        assert "layers.0.gate.weight" not in error


def test_declared_parameters_are_skipped_and_mapped_ones_never(checkpoint):
    saved = checkpoint("qwen3")
    assert_round_trip(saved, run(with_gates, saved, "decoder.layers.*", pp=2, ranks=2))


def test_a_missing_weight_is_an_error_on_every_rank(checkpoint):
    saved = checkpoint("qwen3", without=(DOWN, "model.norm.weight"))
    first, last = run(error_of, round_trip, saved, pp=2, ranks=2)
    assert first == last
    for expected in ("UsageError", DOWN, "model.norm.weight", saved.path, "mcompat.allow_partial_load("):
        assert expected in first


@pytest.mark.slow
def test_a_missing_expert_is_an_error_on_the_ranks_that_hold_the_others(checkpoint):
    expert = "model.layers.1.mlp.experts.3.up_proj.weight"
    for error in run(error_of, round_trip, checkpoint("qwen3_moe", without=(expert,)), ep=2, ranks=2):
        assert expert in error


def partially(checkpoint, *patterns, **layout):
    mcompat.allow_partial_load(*patterns)
    return round_trip(checkpoint, **layout)[1]


def test_only_the_named_weights_may_be_missing(checkpoint):
    error = run(error_of, partially, checkpoint("qwen3", without=(DOWN, "model.norm.weight")), "model.layers.*")
    assert "model.norm.weight" in error
    assert DOWN not in error


def test_a_partial_load_initialises_and_exports_the_rest(checkpoint):
    saved = checkpoint("qwen3", without=(DOWN,))
    for exported in run(partially, saved, "*.down_proj.*", pp=2, ranks=2):
        fresh = dict(exported)[DOWN]
        assert 0.005 < fresh.std() < 0.03  # Megatron's initialisation, not whatever the memory held
        assert_exported(exported, {**saved.weights, DOWN: fresh})


def overlay(whole, partial):
    start()
    driver = Driver(whole.path)
    chunks = driver.build()
    refused = error_of(Driver(partial.path).load, chunks)
    untouched = export(driver, chunks)
    mcompat.allow_partial_load(DOWN)
    Driver(partial.path).load(chunks)
    return refused, untouched, export(driver, chunks)


def test_a_refused_load_changes_nothing_and_a_partial_one_keeps_the_old_value(checkpoint):
    whole, partial = checkpoint("qwen3"), checkpoint("qwen3", without=(DOWN,), seed=1)
    assert not torch.equal(whole.weights["model.norm.weight"], partial.weights["model.norm.weight"])
    refused, untouched, overlaid = run(overlay, whole, partial)
    assert DOWN in refused
    assert_exported(untouched, whole.weights)
    assert_exported(overlaid, {**partial.weights, DOWN: whole.weights[DOWN]})


@pytest.mark.parametrize("function", [mcompat.declare_unmapped, mcompat.allow_partial_load])
@pytest.mark.parametrize("patterns", [(), ("",), (["a"],), ("a", True)])
def test_bad_patterns(function, patterns):
    with pytest.raises(mcompat.UsageError, match="name patterns"):
        function(*patterns)


BIAS = "model.layers.1.self_attn.o_proj.bias"


def test_a_weight_that_no_parameter_takes_is_an_error_on_every_rank(checkpoint):
    saved = checkpoint("qwen3", attention_bias=True)
    assert distance(saved, run_without(PATCH, logits, saved)) > 0.1
    first, last = run(error_of, round_trip, saved, pp=2, ranks=2)
    assert first == last
    for expected in ("UsageError", BIAS, "model.layers.0.self_attn.q_proj.bias", "mcompat.allow_partial_load("):
        assert expected in first
    assert BIAS not in dict(run(partially, saved, "*_proj.bias"))


def test_a_fused_parameter_with_a_missing_part_leaves_no_weight_unused(checkpoint):
    key = "model.layers.0.self_attn.k_proj.weight"
    assert run(error_of, partially, checkpoint("qwen3", without=(key,)), key) is None


def test_a_bias_of_zeros_and_a_layer_beyond_the_model_are_passed_over(checkpoint, tmp_path):
    saved = checkpoint("qwen3")
    shutil.copytree(saved.path, tmp_path, dirs_exist_ok=True)
    extra = {BIAS: torch.zeros(32), "model.layers.2.eh_proj.weight": torch.ones(2, 2)}
    save_file({**saved.weights, **extra}, tmp_path / "model.safetensors", metadata={"format": "pt"})
    assert distance(saved, run(logits, saved._replace(path=str(tmp_path)))) < 1e-4
