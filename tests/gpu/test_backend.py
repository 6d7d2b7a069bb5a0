"""The torch backend against real TransformerEngine."""

import pytest
import torch

from tests.core.attention import batches
from tests.core.backend import scenarios
from tests.gpu import layers
from tests.support.gpu import on_gpu, torch_on_gpu

CASES = [(name, "one") for name in scenarios.MODELS]
CASES += [("gpt", "tp"), ("gpt", "sp"), ("dense", "sp"), ("latent", "tp"), ("latent", "sp"), ("grouped", "sp")]
CASES += [("sequential", "ep"), ("grouped", "ep"), ("fused", "ep"), ("fused", "sp"), ("mtp", "sp"), ("sinks", "sp")]


def origin_of_the_linears():
    from megatron.core.extensions.transformer_engine import TELinear

    return TELinear.__base__.__module__.partition(".")[0]


def test_each_side_is_what_it_claims():
    assert (on_gpu(origin_of_the_linears), torch_on_gpu(origin_of_the_linears)) == ("transformer_engine", "mcompat")


@pytest.mark.parametrize(("name", "layout"), [case for case in CASES if case[0] in scenarios.MODELS])
def test_keys_outputs_and_gradients_are_tes(name, layout):
    ranks = 1 if layout == "one" else 2
    theirs = on_gpu(scenarios.observe, name, layout, ranks=ranks)
    ours = torch_on_gpu(scenarios.observe, name, layout, [rank["state"] for rank in theirs], ranks=ranks)
    for mine, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(mine["numbers"], expected["numbers"], atol=1e-5, rtol=1e-4)
        assert mine["description"] == expected["description"]


def passes(run, name, layout="one", arguments=(), **fields):
    return run(scenarios.build(name, layout, **fields), *arguments)


_PACKED = [name for name in ("dense", "window", "sinks", "fused", "latent") if name in scenarios.MODELS]


@pytest.mark.parametrize("layout", ["one", "cp"])
@pytest.mark.parametrize("name", _PACKED)
def test_packed_batches_give_tes_results_for_each_sequence(name, layout):
    """TransformerEngine has no fp32 kernel for packed batches, so it takes the sequences one by one."""
    expected = on_gpu(passes, batches.one_by_one, name)
    ranks = 1 if layout == "one" else 2
    batches.assert_same(torch_on_gpu(passes, batches.packed, name, layout, (batches.LENGTHS, 4), ranks=ranks), expected)


@pytest.mark.parametrize("name", _PACKED)
def test_the_bf16_kernels_are_as_exact_as_tes(name):
    lengths, wide = (
        (300, 1, 77, 134),
        {"hidden_size": 256, "moe_router_topk": 4} if name == "fused" else {"hidden_size": 256},
    )
    exact = on_gpu(passes, batches.one_by_one, name, "one", (lengths,), **wide)
    theirs = on_gpu(passes, batches.one_by_one, name, "one", (lengths,), **wide, **layers.BF16)
    ours = torch_on_gpu(passes, batches.packed, name, "one", (lengths,), **wide, **layers.BF16)
    allowed = layers.errors([(*theirs, ours[2])], exact)
    assert all(mine < 1.5 * limit for mine, limit in zip(layers.errors([ours], exact), allowed, strict=True))
