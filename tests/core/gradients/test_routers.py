"""The router in cases that the sweep's fp32 model of four experts does not reach."""

import pytest
import torch

import mcompat
from mcompat.versions import matches
from tests.support import models, training
from tests.support.examples import example
from tests.support.processes import patched, stock

HALF = {"bf16": True, "params_dtype": torch.bfloat16}


def router(**fields):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    models.initialize()
    config = models.config(num_layers=1, num_moe_experts=8, **fields)
    return models.gpt(config, get_gpt_layer_local_spec(8)).decoder.layers[0].mlp.router


def tokens():
    return torch.randn(32, 1, 16, generator=torch.Generator().manual_seed(0))


@example("router-half-precision")
def bias_after_an_update(**fields):
    gate = router(**HALF, moe_router_score_function="sigmoid", moe_router_enable_expert_bias=True, **fields).bfloat16()
    gate(tokens().bfloat16())
    return gate.expert_bias.fill_(1).add_(0.001).unique().item()


@pytest.mark.core("<0.13")
def test_half_precision():
    assert patched(bias_after_an_update, moe_input_jitter_eps=0.1) == pytest.approx(1.001)
    if matches("<0.12"):
        assert stock(bias_after_an_update) == 1
        with pytest.raises(RuntimeError, match="same dtype"):
            stock(bias_after_an_update, moe_input_jitter_eps=0.1)


def groups_chosen(numerics):
    """Whether every token goes to the two groups that hold its two best single experts."""
    mcompat.apply(numerics=numerics)
    gate = router(moe_router_num_groups=4, moe_router_group_topk=2, moe_router_topk=2, moe_router_pre_softmax=True)
    best = gate.gating(tokens()).view(32, 4, 2).amax(-1).topk(2).indices
    used = gate(tokens())[1].view(32, 4, 2).any(-1)
    return bool((used.gather(1, best).sum(1) == used.sum(1)).all())


@pytest.mark.core("<0.13")
def test_groups_are_ranked_by_their_share_of_the_routes():
    assert patched(groups_chosen, "0.21")
    assert patched(groups_chosen, "none") == matches(">=0.12")


def balancing_error(numerics):
    """Of the gradient of the logits, against the Switch Transformer's loss in fp32."""
    mcompat.apply(numerics=numerics)
    gate = router(moe_router_score_function="sigmoid", moe_aux_loss_coeff=1.0)
    logits = (4 + torch.arange(8) / 16).expand(4, 1, 8).bfloat16().requires_grad_()  # bf16 rounds their sigmoids alike
    (gate.routing(logits)[0].sum() * 0).backward()
    exact = logits.detach().float().requires_grad_()
    scores = exact.sigmoid() / exact.sigmoid().sum(-1, keepdim=True)
    (8 * scores[..., -2:].mean()).backward()
    return ((logits.grad - exact.grad).norm() / exact.grad.norm()).item()


@pytest.mark.core("<0.18")
def test_the_balancing_loss_takes_its_sigmoid_in_fp32():
    assert patched(balancing_error, "0.21") < 0.01
    assert (patched(balancing_error, "none") < 0.01) == matches(">=0.17")


@example("moe-scores")
@example("moe-loss-scale")
@example("expert-gradient-groups")
@example("moe-capacity-above-tokens")
def routes():
    fields = {"moe_aux_loss_coeff": 0.1, "moe_z_loss_coeff": 0.1, "moe_expert_capacity_factor": 8.0}
    return router(**fields, calculate_per_token_loss=True, moe_token_dispatcher_type="alltoall")(tokens())[0]


@example("empty-microbatch")
@example("expert-gradient-average")
@example("stage-without-experts")
@example("mtp-unused-output-weight")
@example("mtp-position-copy")
@example("tied-fused-gradient")
@example("loss-of-gathered-logits")
@example("label-smoothing-whole-vocabulary")
def a_step():
    return training.step(*training.wrap(models.gpt(models.config(num_layers=1))))


@example("padding-mask-later-stages")
@example("attention-sink-norm")
@example("mtp-padding-mask")
@example("recompute-frozen-input")
@example("recompute-uneven-chunks", recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)
@example("recompute-without-te", recompute_granularity="selective", recompute_modules=["layernorm"])
def logits(**fields):
    return models.gpt(models.config(num_layers=1, **fields))(**models.batch(1))


@example("fused-loss-precision")
def fused_losses():
    return training.next_token_losses(
        models.gpt(models.config(num_layers=1, cross_entropy_loss_fusion=True)), models.batch(1)
    )
