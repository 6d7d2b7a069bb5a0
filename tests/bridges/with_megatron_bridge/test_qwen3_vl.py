"""Qwen3-VL with images, on the wheel whose vision tower needs no TransformerEngine."""

import pytest
import torch

import mcompat
from mcompat.versions import matches
from tests.bridges.critics import assert_critic, load_critic
from tests.bridges.drivers import assert_round_trip, error_of, round_trip, run, run_without
from tests.support.processes import fresh

on_0_3 = pytest.mark.core("==0.16.*")


@on_0_3
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_round_trip(checkpoint, tied):
    saved = checkpoint("qwen3_vl", tied)
    mask = torch.ones_like(saved.inputs["input_ids"])
    assert_round_trip(saved, run(round_trip, saved._replace(inputs={**saved.inputs, "attention_mask": mask}), ranks=1))


@on_0_3
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("stages", [1, 2])
def test_critic(checkpoint, tied, stages):
    saved = checkpoint("qwen3_vl", tied)
    assert_critic(saved, run(load_critic, saved, pp=stages, ranks=stages))


@on_0_3
def test_symptom(checkpoint):
    with pytest.raises(mcompat.UnsupportedError, match="Qwen3VLModelProvider builds needs TransformerEngine"):
        run_without(
            "megatron-bridge-qwen3-vl-local-layers,torch-backend,te-spec-needs-backend",
            round_trip,
            checkpoint("qwen3_vl"),
        )


def without_the_backend(checkpoint):
    import mcompat.auto  # noqa: F401

    return error_of(round_trip, checkpoint)


@pytest.mark.slow
@pytest.mark.core(">=0.17")
def test_a_vision_tower_written_for_te_needs_the_backend(checkpoint):
    settings = {"MCOMPAT_DEVICE": "cpu", "MCOMPAT_DISABLE": "torch-backend"}
    error = fresh(without_the_backend, checkpoint("qwen3_vl"), env=settings, distributed=True)
    assert "vision tower of Qwen3-VL needs TransformerEngine, which is not installed. MCOMPAT_BACKEND=torch" in error


if matches(">=5", "transformers"):

    @on_0_3
    def test_symptom_under_transformers_5(checkpoint):
        with pytest.raises(ValueError, match="too many values to unpack"):
            run_without("megatron-bridge-qwen3-vl-vision-output", round_trip, checkpoint("qwen3_vl"))
