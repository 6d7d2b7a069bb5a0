"""What the doctor says about the installed release, against what happens on it."""

import importlib
import re

import pytest
import torch

from mcompat.doctor.checks.backends import NEEDS, unmet_needs
from mcompat.doctor.environment import Environment
from mcompat.versions import installed
from tests.support import models, training
from tests.support.processes import patched, stock


def train(distributed_optimizer=False, layout=None, **fields):
    models.initialize(**layout or {})
    return training.step(*training.wrap(models.gpt(models.config(**fields)), distributed_optimizer))


def te_spec():
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec

    models.initialize()
    models.gpt(spec=get_gpt_layer_with_transformer_engine_spec())(**models.batch())


def context_parallel():
    models.initialize(context_parallel_size=2)
    models.gpt(models.config(context_parallel_size=2))(**{**models.batch(), "attention_mask": None})


def packed():
    from megatron.core.packed_seq_params import PackedSeqParams

    models.initialize()
    bounds = torch.tensor([0, 4, 8], dtype=torch.int32)
    sequences = PackedSeqParams("thd", cu_seqlens_q=bounds, cu_seqlens_kv=bounds, max_seqlen_q=4, max_seqlen_kv=4)
    models.gpt()(**{**models.batch(1), "attention_mask": None}, packed_seq_params=sequences)


def flash_decode():
    models.initialize()
    attention = models.gpt().decoder.layers[0].self_attention
    (getattr(attention, "flash_decode", None) or attention.flash_decoding)(*[torch.zeros(1, 1, 1, 1)] * 8)


USES = {
    "the TransformerEngine layer spec": te_spec,
    "fp8": lambda: train(fp8="hybrid"),
    "apply_rope_fusion": lambda: train(apply_rope_fusion=True),
    "moe_permute_fusion": lambda: train(num_moe_experts=2, moe_permute_fusion=True),
    "context_parallel_size > 1": context_parallel,
    "packed_seq_params": packed,
    "sequence_parallel": lambda: train(layout={"tensor_model_parallel_size": 2}, sequence_parallel=True),
    "num_moe_experts": lambda: train(num_moe_experts=2),
    "use_distributed_optimizer": lambda: train(distributed_optimizer=True),
    "gradient_accumulation_fusion": lambda: train(gradient_accumulation_fusion=True),
    "flash_decode": flash_decode,
    "Mamba layers": lambda: importlib.import_module("megatron.core.ssm.triton_cache_manager"),
    "importing GPTModel": lambda: importlib.import_module("megatron.core.models.gpt"),
}
TWO_RANKS = ("context_parallel_size > 1", "sequence_parallel")
NAMES_A_BACKEND = re.compile(
    r"\bTE|te_general|(?i:transformer.?engine|apex|flash.attn|triton)|fused_permute|torch LayerNorm"
    r"|StopIteration:  when instantiating TransformerLayer|'NoneType' object is not callable"  # its layers are mocks
)
ABSENT = [need.option for need in NEEDS if not any(map(installed, need.backends))]


def use(option):
    USES[option]()


def works(run, option):
    try:
        run(use, option, ranks=2 if option in TWO_RANKS else 1)
    except Exception as error:
        assert NAMES_A_BACKEND.search(f"{type(error).__name__}: {error}"), "it fails for another reason"
        return False
    return True


@pytest.mark.parametrize("option", dict.fromkeys(ABSENT))
def test_what_fails_without_a_backend(option, monkeypatch):
    monkeypatch.setenv("MCOMPAT_DEVICE", "cpu")  # as in the processes below
    environment = Environment()
    needs = [need for need in unmet_needs(environment) if need.option == option]
    assert works(stock, option) == all(need.refused_by for need in needs)
    assert works(patched, option) == all(environment.active([need.patch]) for need in needs)


def test_deep_on_a_healthy_environment(row):
    report = row.doctor("--deep", CUDA_VISIBLE_DEVICES="")
    assert report.ids() == [] and set(report.outcomes().values()) == {"ok"}
    assert list(report.outcomes())[-3:] == ["import megatron-core", "save", "resume"]
    assert "MCOMPAT_DEVICE=cpu, as there is no GPU" in report["steps"][-1]["detail"]
    assert report.patch("rotary-keywords")["state"] == "applied"
