"""A checkpoint of 8-bit weights gives the logits that transformers gives with each weight times its scale."""

import itertools
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from safetensors.torch import load_file, save, save_file

from tests.bridges import checkpoints
from tests.bridges.drivers import (
    BRIDGE,
    Driver,
    assert_exported,
    assert_round_trip,
    distance,
    error_of,
    logits,
    round_trip,
    run,
    run_without,
    start,
)
from tests.bridges.tiers import EACH_BRIDGE, NEWEST

FP8, WHOLE = torch.float8_e4m3fn, 10**6
DOWN = "model.layers.0.mlp.down_proj"


def quantized(saved, folder, block=(20, 12), dtype=FP8, suffix="_scale_inv", stated=None, extra=None):
    """The blocks divide no weight evenly."""
    stored, plain = dict(saved.weights), dict(saved.weights)
    for name in (name for name in saved.weights if name.endswith("_proj.weight")):
        weight = saved.weights[name]
        starts = [range(0, size, step) for size, step in zip(weight.shape, block, strict=True)]
        small, whole, scales = torch.empty_like(weight, dtype=dtype), torch.empty_like(weight), []
        for row, column in itertools.product(*starts):
            part = slice(row, row + block[0]), slice(column, column + block[1])
            scales.append(weight[part].abs().max() / 120)
            small[part] = (weight[part] / scales[-1]).to(dtype)
            whole[part] = small[part].float() * scales[-1]
        stored.update({name: small, name + suffix: torch.stack(scales).view(*map(len, starts))})
        plain[name] = whole
    model = transformers.AutoModelForCausalLM.from_pretrained(saved.path)
    model.load_state_dict(plain)
    model.save_pretrained(folder)
    save_file({**stored, **(extra or {})}, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": stated or block}
    (folder / "config.json").write_text(json.dumps(config))
    return checkpoints.measure(model, folder, saved.inputs)._replace(weights=plain)


@pytest.mark.parametrize(
    "form",
    [
        pytest.param({}, id="fp8-blocks", marks=EACH_BRIDGE),
        pytest.param({"block": (WHOLE, WHOLE), "suffix": "_scale"}, id="fp8-tensors", marks=NEWEST),
        pytest.param({"block": (1, WHOLE), "suffix": "_scale", "dtype": torch.int8}, id="int8-rows", marks=NEWEST),
    ],
)
def test_the_weights_are_scaled(checkpoint, tmp_path, form):
    saved = quantized(checkpoint("qwen3"), tmp_path, **form)
    assert_round_trip(saved, run(round_trip, saved, ranks=1))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tp", "pp"])
def test_on_two_ranks(checkpoint, tmp_path, layout):
    saved = quantized(checkpoint("qwen3"), tmp_path)
    assert_round_trip(saved, run(round_trip, saved, ranks=2, **{layout: 2}))


@pytest.mark.slow
@pytest.mark.core("<0.21")  # megatron-bridge 0.8 scales this form itself
def test_symptom(checkpoint, tmp_path):
    saved = quantized(checkpoint("qwen3"), tmp_path)
    assert distance(saved, run_without(f"{BRIDGE}-quantized-weights,{BRIDGE}-strict-loading", logits, saved)) > 0.1


def save_again(source, target):
    start()
    driver = Driver(source)
    driver.save(driver.build(), Path(target))


@pytest.mark.slow
def test_a_save_is_plain(checkpoint, tmp_path):
    saved = quantized(checkpoint("qwen3"), tmp_path / "source", extra={f"{DOWN}.input_scale": torch.ones(1)})
    run(save_again, saved.path, tmp_path / "target")
    assert_exported(load_file(tmp_path / "target/model.safetensors").items(), saved.weights)
    if BRIDGE == "mbridge":  # megatron-bridge's save_hf_weights writes no config
        assert "quantization_config" not in (tmp_path / "target/config.json").read_text()


@pytest.mark.parametrize(
    ("form", "message"),
    [
        pytest.param(
            {"stated": (8, 8), "dtype": torch.int8, "suffix": "_scale"}, "blocks of 8 do not fit", marks=NEWEST
        ),
        pytest.param({"extra": {f"{DOWN}.weight_zero_point": torch.ones(1)}}, "weight_zero_point", marks=NEWEST),
        pytest.param({"extra": {f"{DOWN}.SCB": torch.ones(1)}}, "SCB", marks=pytest.mark.slow),
    ],
)
def test_what_cannot_be_scaled_is_refused(checkpoint, tmp_path, form, message):
    assert message in run(error_of, logits, quantized(checkpoint("qwen3"), tmp_path, **form))


def load(checkpoint, **layout):
    start(**layout)
    Driver(checkpoint.path).build()


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tp", "pp"])
def test_both_ranks_refuse_blocks_that_do_not_fit(checkpoint, tmp_path, layout):
    saved = quantized(checkpoint("qwen3"), tmp_path, stated=(8, 8), dtype=torch.int8, suffix="_scale")
    for error in run(error_of, load, saved, ranks=2, **{layout: 2}):
        assert "blocks of 8 do not fit" in error


def streamed(source, **options):
    start()
    driver = Driver(source)
    stream = driver.bridge._model_bridge.stream_weights_hf_to_megatron(
        driver.bridge.hf_pretrained, driver.build(), **options
    )
    return {each.param_name: each.weight for each in stream}


def streamed_from(source, content):
    return streamed(source, hf_state_dict=safetensors.torch.load(content))


if BRIDGE == "megatron-bridge":

    @pytest.mark.slow
    def test_a_stream_is_scaled_too(checkpoint, tmp_path):
        saved = quantized(checkpoint("qwen3"), tmp_path)
        weight = run(streamed, saved.path)["decoder.layers.0.mlp.linear_fc2.weight"]
        assert torch.equal(weight, saved.weights[f"{DOWN}.weight"])

    @pytest.mark.slow
    @pytest.mark.core(">=0.21")
    def test_weights_given_to_a_stream_bring_their_own_scales(checkpoint, tmp_path):
        saved, scale = quantized(checkpoint("qwen3"), tmp_path), f"{DOWN}.weight_scale_inv"
        given = load_file(tmp_path / "model.safetensors")
        given[scale] = 2 * given[scale]
        weight = run(streamed_from, saved.path, save(given))["decoder.layers.0.mlp.linear_fc2.weight"]
        assert torch.equal(weight, 2 * saved.weights[f"{DOWN}.weight"])
        del given[scale]
        assert f"without its scale, {scale}" in run(error_of, streamed_from, saved.path, save(given))
