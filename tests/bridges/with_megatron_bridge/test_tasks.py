"""`build_conversion_tasks`, and the faults of single releases."""

import pytest

import mcompat
from tests.bridges.critics import load_critic
from tests.bridges.drivers import (
    Driver,
    assert_round_trip,
    distance,
    error_of,
    export,
    forward,
    logits,
    round_trip,
    run,
    run_without,
    start,
)
from tests.bridges.test_strict_loading import DOWN, PATCH, add_gates


@pytest.mark.core("<0.21")
def test_symptom_of_a_missing_weight(checkpoint):
    saved = checkpoint("qwen3", without=(DOWN,))
    assert not distance(saved, run_without(PATCH, logits, saved)) < 0.1


def tasks_of_override(checkpoint, kind, declared=()):
    start()
    driver = Driver(checkpoint.path)
    chunks = driver.build(None if kind == "own" else add_gates, load=False)
    base = type(driver.bridge._model_bridge)
    ready = [] if kind != "own" else driver.bridge.get_conversion_tasks(chunks)
    if declared:
        mcompat.declare_unmapped(*declared)

    class Override(base):
        def build_conversion_tasks(self, hf_pretrained, megatron_model):
            if kind == "own":
                return [None, *ready[1:]]
            tasks = super().build_conversion_tasks(hf_pretrained, megatron_model)
            return [task for task in tasks if task is not None] if kind == "filtering" else [*tasks, None]

    return [task.param_name for task in Override().build_conversion_tasks(driver.bridge.hf_pretrained, chunks)]


@pytest.mark.parametrize(("kind", "name"), [("filtering", "layers.0.gate.weight"), ("own", ".weight")])
def test_an_override_cannot_hide_a_parameter(checkpoint, kind, name):
    error = run(error_of, tasks_of_override, checkpoint("qwen3"), kind)
    assert name in error
    assert "declare_unmapped" in error


def test_an_override_never_returns_none(checkpoint):
    names = run(tasks_of_override, checkpoint("qwen3"), "padding", declared=["*.gate.weight"])
    assert len(names) == 3 + 2 * 8


def test_symptom_of_a_tied_critic(checkpoint):
    with pytest.raises(RuntimeError, match=r"ended with -6|size|Connection (closed|reset)"):
        run_without("megatron-bridge-tied-critic", load_critic, checkpoint("qwen3", True), pp=2, ranks=2)


def critic_then_actor(checkpoint):
    start()
    provider = Driver(checkpoint.path).provider()
    load = provider.pre_wrap_hook
    provider.provide_distributed_model(wrap_with_ddp=False, pre_wrap_hook=lambda m: load(mcompat.attach_value_head(m)))
    return forward(provider.provide_distributed_model(wrap_with_ddp=False), checkpoint.inputs)


def test_one_provider_for_critic_and_actor(checkpoint):
    saved = checkpoint("qwen3")
    assert distance(saved, run(critic_then_actor, saved)) < 1e-4


@pytest.mark.core("<0.16")
def test_symptom_of_head_dim(checkpoint):
    with pytest.raises((RuntimeError, ValueError), match=r"(?i)shape"):
        run_without("megatron-bridge-head-dim", round_trip, checkpoint("qwen3"))


@pytest.mark.core("<0.16")
def test_symptom_of_swapped_arguments(checkpoint):
    with pytest.raises(ValueError, match=r"state\.source is required"):
        run_without("megatron-bridge-load-arguments", load_critic, checkpoint("qwen3"), as_hook=False)


def through_the_builder(checkpoint):
    start()
    driver = Driver(checkpoint.path)
    chunks = driver.bridge.get_model(wrap_with_ddp=False, mixed_precision_wrapper=None)
    return forward(chunks, checkpoint.inputs), export(driver, chunks)


@pytest.mark.core(">=0.21")
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_get_model(checkpoint, family):
    saved = checkpoint(family)
    assert_round_trip(saved, run(through_the_builder, saved, ranks=1))


def fused_lora():
    from megatron.bridge.peft import lora_layers

    return error_of(lora_layers.te.Linear, 2, 2), isinstance(object(), lora_layers.te.Linear)


def test_a_stand_in_raises_when_used():
    error, is_instance = run(fused_lora)
    assert (
        error == "UnsupportedError: transformer_engine.pytorch.Linear needs TransformerEngine, which is not installed."
    )
    assert not is_instance


@pytest.mark.core(">=0.16")
def test_a_family_that_asks_for_a_block_spec(checkpoint):
    saved = checkpoint("glm4_moe", n_routed_experts=4, num_nextn_predict_layers=0, attention_bias=True)
    assert distance(saved, run(logits, saved)) < 1e-4
