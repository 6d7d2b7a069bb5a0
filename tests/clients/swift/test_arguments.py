import importlib

import pytest
import torch
import transformers

from tests.clients import reference, weights
from tests.clients.swift import machine
from tests.support.processes import patched

TOKENS = torch.randint(2, reference.VOCABULARY, (1, 8), generator=torch.Generator().manual_seed(0))


def import_arguments():
    machine.put_on_path()
    importlib.import_module("swift.megatron.arguments")


def test_the_arguments_need_transformer_engine_through_mcore_bridge():
    with pytest.raises(ModuleNotFoundError, match="transformer_engine"):
        patched(import_arguments)


def logits(model_path, model_type):
    machine.start()
    from swift.megatron.arguments import MegatronArguments
    from swift.megatron.model import get_mcore_model

    arguments = MegatronArguments(
        model=model_path,
        model_type=model_type,
        check_model=False,
        use_hf=True,
        torch_dtype=torch.float32,
        fp16=False,
        bf16=False,
        recompute_granularity="none",
        apply_rope_fusion=False,
        moe_grouped_gemm=False,
        moe_permute_fusion=False,
        megatron_extra_kwargs={"persist_layer_norm": False},
    )
    source = transformers.AutoModelForCausalLM.from_pretrained(model_path)
    [model] = get_mcore_model(arguments, source.config)
    weights.load(model, source.state_dict())
    positions = torch.arange(TOKENS.shape[1])[None]
    return model.eval()(input_ids=TOKENS, position_ids=positions, attention_mask=None).detach()


@pytest.mark.core(">=0.16,<0.20")
def test_past_that_import_the_arguments_build_the_model_of_transformers(tmp_path):
    result = patched(logits, reference.save("Qwen3", tmp_path), "qwen3")
    torch.testing.assert_close(result, reference.model("Qwen3")(TOKENS).logits.detach(), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "message",
    [
        pytest.param("No module named 'transformer_engine'", marks=pytest.mark.core("<0.13")),
        pytest.param("no attribute '_apply_expert_bias'", marks=pytest.mark.core(">=0.15,<0.16")),
        pytest.param("no attribute '_input_layernorm_returns_residual'", marks=pytest.mark.core(">=0.20,<0.21")),
        pytest.param("missing 1 required positional argument: 'submodules'", marks=pytest.mark.core(">=0.21")),
    ],
)
def test_outside_its_declared_range_mcore_bridge_stops(message, tmp_path):
    with pytest.raises((AttributeError, ImportError, TypeError), match=message):
        patched(logits, reference.save("Qwen3", tmp_path), "qwen3")
