"""A tied embedding on a last stage that also predicts, with `gradient_accumulation_fusion`. Against the oracle."""

import functools
from types import SimpleNamespace

import pytest

from mcompat.versions import matches
from tests.support.processes import LAYERS, patched
from tests.sweep.cells import cell
from tests.sweep.run import sweep

pytestmark = [pytest.mark.core(">=0.12"), pytest.mark.ci("0.16", "0.21")]


def with_apexs_product(function, *args):
    """apex does not build here, and this sum is all that Megatron takes from its extension."""
    from megatron.core.tensor_parallel import layers

    def accumulate(inputs, gradient, total):
        total.addmm_(gradient.flatten(0, -2).t(), inputs.flatten(0, -2))

    layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=accumulate)
    layers._grad_accum_fusion_available = True
    return function(*args)


@pytest.mark.parametrize("apex", [False, True], ids=["without apex", "with apex"])
def test_both_uses_reach_the_gradient(monkeypatch, apex):
    monkeypatch.setenv(LAYERS, "te")  # with which the sweep turns the fusion on
    case, launch = cell("pp", "mtp", "tied"), functools.partial(patched, with_apexs_product) if apex else patched
    before, after = (sweep([case], launch, "0.21", skip)[case] for skip in ("tied-fused-gradient", ()))
    assert after.outcome == "agrees"
    if apex == matches("<0.20"):
        assert before.outcome == "wrong" and "word_embeddings" in before.detail
    else:
        assert before.digest == after.digest
