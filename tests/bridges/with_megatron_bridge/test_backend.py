"""The families that need TransformerEngine's spec, on the torch backend."""

import tempfile

import pytest
import torch

from mcompat import UnsupportedError
from mcompat.versions import matches
from tests.bridges import checkpoints
from tests.bridges.drivers import (
    Driver,
    assert_round_trip,
    distance,
    forward,
    logits,
    round_trip,
    run,
    run_without,
    start,
)
from tests.support.examples import example

_GEMMA = {"tied": True, "sliding_window": 5, "query_pre_attn_scalar": 16}
FAMILIES = {
    "gemma2": _GEMMA,
    "gemma3_text": {**_GEMMA, "num_hidden_layers": 6},
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 4, "num_experts_per_tok": 2},
}
# The cores of the releases that have each.
_CORES = {"gemma2": "<0.21", "gemma3_text": ">=0.16", "gpt_oss": ">=0.16"}
PRESENT = [family for family, cores in _CORES.items() if matches(cores)]
SETTING = {"MCOMPAT_BACKEND": "torch"}


@example("megatron-bridge-own-windows", core="<0.19")
def logits_of_gemma2():
    with tempfile.TemporaryDirectory() as folder:
        saved = checkpoints.save(folder, "gemma2", **FAMILIES["gemma2"])
        return forward(Driver(saved.path).build(), saved.inputs)


@example("megatron-bridge-qwen3-vl-merger", "qwen3_vl", core=">=0.17,<0.20")
def weights_of(family):
    with tempfile.TemporaryDirectory() as folder:
        saved = checkpoints.save(folder, family, **FAMILIES.get(family, {}))
        return [parameter.data for parameter in Driver(saved.path).build()[0].parameters()]


@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", PRESENT)
def test_the_family_gives_transformers_logits(checkpoint, family, tp):
    saved = checkpoint(family, **FAMILIES[family])
    assert_round_trip(saved, run(round_trip, saved, tp=tp, ep=tp if family == "gpt_oss" else 1, etp=1, ranks=tp))


@pytest.mark.core("<0.19")
def test_gemma_2_is_wrong_as_published(checkpoint):
    saved = checkpoint("gemma2", **_GEMMA)
    assert distance(saved, run_without("megatron-bridge-own-windows", logits, saved)) > 0.1


@pytest.mark.core(">=0.17")
def test_the_vision_tower_gives_transformers_logits(checkpoint):
    saved = checkpoint("qwen3_vl")
    saved = saved._replace(inputs={**saved.inputs, "position_ids": None})
    assert_round_trip(saved, [run(round_trip, saved)])


def with_lora(checkpoint, tp):
    """Logits with adapters that depend on their names alone, and without them."""
    from megatron.bridge.peft.lora import LoRA

    from mcompat.selftest.weights import seed_weights

    start(tp=tp)
    model = seed_weights(LoRA(dim=4, alpha=8)(Driver(checkpoint.path).build(), training=True)[0])
    adapted = forward([model], checkpoint.inputs)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "adapter.linear_out" in name:
                parameter.zero_()
    return adapted, forward([model], checkpoint.inputs)


@pytest.mark.ci("0.16", "0.21")
def test_lora_under_sequence_parallelism_is_that_of_one_rank(checkpoint):
    saved = checkpoint("qwen3")
    adapted, plain = run(with_lora, saved, 1, env=SETTING)
    assert (adapted - plain).abs().max() > 0.01
    torch.testing.assert_close(run(with_lora, saved, 2, ranks=2, env=SETTING)[0][0], adapted, atol=1e-4, rtol=0)


@example("megatron-bridge-verl-names", core="<0.16")
def loaded_as_verl_does(allowed=()):
    with tempfile.TemporaryDirectory() as folder:
        saved = checkpoints.save(folder, "llama")
        driver = Driver(saved.path)
        chunks = driver.build()
        chunks[0].output_layer.weight.data.zero_()
        driver.bridge.load_hf_weights(chunks, saved.path, allowed_mismatched_params=list(allowed))
        return torch.equal(chunks[0].output_layer.weight, saved.weights["lm_head.weight"])


def load_as_verl_does(allowed):
    start()
    return loaded_as_verl_does(allowed)


@pytest.mark.core("<0.16")
def test_the_first_bridge_takes_verls_empty_list_of_mismatches():
    assert run(load_as_verl_does, [])
    with pytest.raises(UnsupportedError, match="allowed_mismatched_params"):
        run(load_as_verl_does, ["output_layer.weight"])


def use_a_private_name_of_modelopt():
    from megatron.bridge.training.post_training import checkpointing

    with pytest.raises(UnsupportedError, match="needs modelopt"):
        checkpointing._load_extra_state_from_sharded_checkpoint()


@pytest.mark.core(">=0.19")
def test_the_export_code_imports_without_modelopt():
    run(use_a_private_name_of_modelopt)
