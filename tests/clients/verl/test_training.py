"""verl's workers take two PPO steps with an actor and a critic, and must match transformers and torch's AdamW."""

import pytest
import torch

from mcompat import MCompatError
from mcompat.versions import matches
from tests.clients import ppo, reference
from tests.clients.verl import engines, machine, workers
from tests.clients.verl.machine import each_verl
from tests.support.processes import stock


def check(version, folder, architecture="Qwen3", roles=ppo.ROLES, ranks=1, tolerance=ppo.FP32, **options):
    # The engine averages over the tokens of a step, not of each micro-batch, and mbridge's value head has no bias.
    train, recipe = (engines.train, (ppo.BATCH, False)) if version == "0.9.1" else (workers.train, ())
    expected = {role: ppo.expected(architecture, role, *recipe) for role in roles}
    path = reference.save(architecture, folder / "model")
    for result in machine.run(train, version, folder, path, architecture, roles, ranks=ranks, **options):
        for role in roles:
            print(
                role,
                "is off by",
                *(f"{(result[role][k] - v).abs().max():.2e} in {k}" for k, v in expected[role].items()),
            )
        torch.testing.assert_close(result, expected, **tolerance)


@each_verl()
def test_in_fp32(version, tmp_path):
    check(version, tmp_path)


@each_verl()
def test_in_bf16_as_verl_does_by_default(version, tmp_path):
    check(version, tmp_path, fp32=False, tolerance=ppo.BF16)


@pytest.mark.slow
@each_verl()
def test_it_stops_without_the_patches(version, tmp_path):
    symptoms = (
        "Packed sequence is not supported|unexpected keyword argument|cannot import name|No module named|"
        "encoder_and_decoder|rope_theta|Unsupported parameter name|No available nccl backend|'TENorm' is not defined"
    )
    with pytest.raises(Exception, match=symptoms):
        check(version, tmp_path, on=stock)


@pytest.mark.slow
@each_verl()
@pytest.mark.parametrize("architecture", ["Qwen3Moe", "Qwen2Moe"])
def test_experts(version, architecture, tmp_path):
    check(version, tmp_path, architecture, transformer=machine.UNFUSED)


@pytest.mark.slow
@each_verl("0.4.1", "0.5.0", "0.6.1", "0.7.1")
def test_tensor_parallel(version, tmp_path):
    # The critic is left out: verl never sums the gradient of its value head's bias over the sequence's shards.
    check(version, tmp_path, roles=["actor"], ranks=2, megatron={"tensor_model_parallel_size": 2})


@pytest.mark.slow
@each_verl("0.4.1", "0.5.0", "0.6.1", "0.7.1")
def test_pipeline_parallel(version, tmp_path):
    check(version, tmp_path, ranks=2, megatron={"pipeline_model_parallel_size": 2})


INTERLEAVED = {"ranks": 2, "megatron": {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2}}


@pytest.mark.slow
@each_verl("0.6.1", "0.7.1")
def test_interleaved(version, tmp_path):
    check(version, tmp_path, **INTERLEAVED)


@pytest.mark.slow
@each_verl("0.4.1", "0.5.0")
def test_interleaved_by_the_global_rank(version, tmp_path):
    if matches(">=0.13"):
        with pytest.raises(MCompatError, match="global-virtual-rank"):
            check(version, tmp_path / "refused", **INTERLEAVED)
    check(version, tmp_path, env={"MCOMPAT_ENABLE": "global-virtual-rank"}, **INTERLEAVED)


@pytest.mark.slow
@each_verl("0.9.1")
def test_recomputation_with_verls_own_backward_pass(version, tmp_path):
    options = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    check(version, tmp_path, roles=["actor"], transformer=options)
