"""Fields for mixtures of experts that 0.11 lacks, against what later releases do with them."""

import pytest
import torch

from mcompat import UnsupportedError
from tests.support import models
from tests.support.processes import patched, stock

EXPERTS = {"num_moe_experts": 2, "moe_token_dispatcher_type": "alltoall", "num_layers": 1}
SELECTIVE = {"recompute_granularity": "selective"}
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def recomputation(choices):
    """For each choice of fields, how often attention and the router ran, and whether the gradient was unchanged."""
    models.initialize()
    results, reference = [], None
    for fields in [{}, *choices]:
        model, calls = models.gpt(models.config(**EXPERTS, **fields)), []
        layer = model.decoder.layers[0]
        for index, module in enumerate((layer.self_attention.core_attention, layer.mlp.router)):
            module.register_forward_pre_hook(lambda *_, index=index, calls=calls: calls.append(index))
        model(**models.batch()).square().sum().backward()
        gradient = model.embedding.word_embeddings.weight.grad
        reference = gradient if reference is None else reference
        results.append((calls.count(0), calls.count(1), torch.allclose(gradient, reference, atol=1e-5)))
    return results[1:]


def test_recompute_modules_chooses_what_runs_twice():
    choices = [{**SELECTIVE, "recompute_modules": names} for names in (["core_attn"], ["moe"], ["core_attn", "moe"])]
    choices += [{"recompute_modules": ["mlp"]}, {**FULL, "moe_layer_recompute": True}]
    *results, beside_full = patched(recomputation, choices)
    assert results == [(2, 1, True), (1, 2, True), (2, 2, True), (1, 1, True)]
    assert beside_full in [(2, 2, True), (2, 3, True)]  # 0.11 nests the two


@pytest.mark.core("<0.12")
def test_other_modules_are_refused():
    with pytest.raises(UnsupportedError, match=r"recompute_modules=\['mlp'\]"):
        patched(recomputation, [{**SELECTIVE, "recompute_modules": ["moe", "mlp"]}])


def configure(**fields):
    models.initialize()
    models.config(**fields)


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        pytest.param({"recompute_modules": ["moe"]}, TypeError, marks=pytest.mark.core("<0.12")),
        pytest.param({"moe_router_dtype": "fp32"}, TypeError, marks=pytest.mark.core("<0.12")),
        pytest.param({"moe_layer_recompute": True, **FULL}, ValueError, marks=pytest.mark.core(">=0.12")),
    ],
)
def test_stock_rejects_them(fields, error):
    with pytest.raises(error, match=next(iter(fields)).replace("_", ".")):
        stock(configure, **fields)


def routed_in(dtype, dispatcher):
    models.initialize()
    fields = {**EXPERTS, "moe_token_dispatcher_type": dispatcher, "bf16": True, "params_dtype": torch.bfloat16}
    layer = models.gpt(models.config(**fields, moe_router_dtype=dtype)).decoder.layers[0].mlp
    hidden = torch.randn(8, 1, 16).bfloat16()
    logits, output = layer.router.gating(hidden), layer(hidden)[0]
    exact = hidden.double() @ layer.router.weight.double().T
    return logits.dtype, (logits - exact).abs().max().item() < 1e-6, output.dtype


@pytest.mark.core("<0.13")
@pytest.mark.parametrize(
    ("name", "dtype", "dispatcher"),
    [(None, torch.bfloat16, "alltoall"), ("fp32", torch.float32, "alltoall"), ("fp64", torch.float64, "allgather")],
)
def test_the_router_works_in_the_dtype_asked_for(name, dtype, dispatcher):
    assert patched(routed_in, name, dispatcher) == (dtype, name is not None, torch.bfloat16)
