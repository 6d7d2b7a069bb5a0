"""Layer specs made and edited the way that code for another release does it."""

import copy
import pickle

import pytest
import torch

import mcompat
from mcompat import UnsupportedError
from mcompat.engine.actions import load
from mcompat.patches.layers.spec_keywords import SPECS, TARGETS
from mcompat.versions import matches
from tests.support import models
from tests.support.processes import patched, stock

SHARED = {"num_moe_experts": 2, "moe_token_dispatcher_type": "alltoall", "moe_shared_expert_intermediate_size": 8}


def local_spec(**keywords):
    return load(f"{SPECS}:get_gpt_layer_local_spec")(**keywords)


def keywords_left_unknown():
    """Without TransformerEngine its spec cannot be made, but the call gets past its keywords."""
    from megatron.core.models import gpt  # noqa: F401

    unknown = []
    for target, keywords, releases in TARGETS:
        if matches(releases):
            try:
                load(target)(**{name: neutral.values[0] for name, neutral in keywords.items()})
            except Exception as error:
                if "unexpected keyword" in str(error) or isinstance(error, UnsupportedError):
                    unknown.append(f"{target}: {error}")
    return unknown


def test_spec_functions_take_every_releases_keywords():
    assert patched(keywords_left_unknown) == []
    assert bool(stock(keywords_left_unknown))


def logits(**keywords):
    models.initialize()
    return models.gpt(spec=local_spec(**keywords))(**models.batch())


def test_neutral_keywords_change_nothing():
    neutral = {"qk_l2_norm": False, "use_kitchen_attention": False, "moe_use_legacy_grouped_gemm": False}
    assert torch.equal(patched(logits, **neutral), stock(logits))


@pytest.mark.parametrize(
    "keyword",
    [
        pytest.param("use_kitchen_attention", marks=pytest.mark.core("<0.16")),
        pytest.param("moe_use_legacy_grouped_gemm", marks=pytest.mark.core(">=0.17")),
    ],
)
def test_a_missing_feature_is_refused(keyword):
    with pytest.raises(UnsupportedError, match=keyword):
        patched(logits, **{keyword: True})


def gated_logits(way):
    models.initialize()
    spec = local_spec(num_experts=2, moe_grouped_gemm=False)
    if way == "spec":
        spec.submodules.mlp.submodules.shared_experts.params["gate"] = True
        spec = pickle.loads(pickle.dumps(copy.deepcopy(spec)))
    model = models.gpt(models.config(**SHARED, **{"moe_shared_expert_gate": True} if way == "config" else {}), spec)
    return model(**models.batch())


def test_the_spec_and_the_config_both_turn_on_the_shared_experts_gate():
    by_spec, by_config, without = (patched(gated_logits, way) for way in ("spec", "config", None))
    assert torch.equal(by_spec, by_config)
    assert not torch.allclose(by_spec, without)


def test_stock_knows_one_way_to_the_gate():
    with pytest.raises((TypeError, AttributeError), match=r"gate|'functools.partial' object has no attribute"):
        stock(gated_logits, "spec" if matches(">=0.16") else "config")


def edited_mlp():
    from megatron.core.tensor_parallel import ColumnParallelLinear
    from megatron.core.transformer.mlp import MLP
    from megatron.core.transformer.moe.moe_layer import MoELayer

    models.initialize()
    spec = local_spec()
    mlp = spec.submodules.mlp
    assert (mlp.module, local_spec(num_experts=2).submodules.mlp.module) == (MLP, MoELayer)
    mlp.submodules.linear_fc1 = type("OwnLinear", (ColumnParallelLinear,), {})
    mlp.module = type("OwnMLP", (MLP,), {})
    built = models.gpt(spec=spec).decoder.layers[0].mlp
    return type(built).__name__, type(built.linear_fc1).__name__


@pytest.mark.core(">=0.17")
def test_the_mlp_spec_can_be_edited():
    assert patched(edited_mlp) == ("OwnMLP", "OwnLinear")


def route(**keywords):
    models.initialize()
    router = models.gpt(models.config(**SHARED)).decoder.layers[0].mlp.router
    hidden = torch.ones(4, 1, 16)
    return torch.equal(router(hidden, **keywords)[0], router.routing(router.gating(hidden), **keywords)[0])


@pytest.mark.core("<0.20")
def test_the_router_takes_later_keywords_only_as_none():
    assert patched(route, padding_mask=None, input_ids=None, packed_seq_params=None)
    with pytest.raises(UnsupportedError, match="input_ids"):
        patched(route, input_ids=torch.ones(1, 4))


def fc1(ranks, opt_in=False):
    if opt_in:
        mcompat.apply(only=["gated-fc1-stride"])
    models.initialize(tensor_model_parallel_size=ranks)
    weight = models.gpt(models.config(gated_linear_unit=True)).decoder.layers[0].mlp.linear_fc1.weight
    return weight.detach().chunk(weight.partition_stride)


def gathered(pieces):
    return torch.cat([piece for stride in zip(*pieces, strict=True) for piece in stride])


@pytest.mark.core("<0.17")
def test_a_gather_that_trusts_the_stride_gets_the_whole_weight_only_with_the_opt_in_patch():
    whole = torch.cat(stock(fc1, 1))
    assert torch.equal(gathered(patched(fc1, 2, opt_in=True, ranks=2)), whole)
    assert torch.equal(gathered(patched(fc1, 2, ranks=2)), whole) == matches(">=0.16")
