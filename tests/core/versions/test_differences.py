"""Each listed difference in numbers is real on exactly the releases named, and is aligned only on request."""

import math

import pytest
import torch

import mcompat
from mcompat.versions import matches
from mcompat.versions.differences import DIFFERENCES
from tests.support import models
from tests.support.builders import latent_attention, predicting_gpt
from tests.support.processes import patched


def listed(id_):
    [difference] = [difference for difference in DIFFERENCES if difference.id == id_]
    return matches(difference.when)


def loss_factors(opt_in):
    """What the schedule multiplies a loss of two values, of three, and of three counted per token, by."""
    from megatron.core.pipeline_parallel import get_forward_backward_func

    if opt_in:
        mcompat.apply(only=["cp-loss-scale"])
    models.initialize(context_parallel_size=2)
    factors = []
    for count, per_token in [((), False), ((torch.tensor(1),), False), ((torch.tensor(1),), True)]:
        model = models.gpt(models.config(calculate_per_token_loss=per_token))
        one = torch.ones((), requires_grad=True)
        get_forward_backward_func()(
            forward_step_func=lambda *_, one=one, count=count: (one, lambda output: (output.clone(), *count, {})),
            data_iterator=None,
            model=[model],
            num_microbatches=1,
            seq_length=1,
            micro_batch_size=1,
        )
        factors.append(one.grad.item())
    return factors


def test_loss_scaling_under_context_parallelism():
    expected = [1 if listed("cp-loss-never-scaled") else 2, 2 if listed("cp-loss-always-scaled") else 1, 1]
    assert patched(loss_factors, opt_in=False, ranks=2) == [expected] * 2


@pytest.mark.core("<0.14")
def test_loss_scaling_can_be_aligned():
    assert patched(loss_factors, opt_in=True, ranks=2) == [[2, 1, 1]] * 2


def mla_scales(opt_in):
    """The two defaults, and the value of mscale behind the softmax scale and behind the rotary table."""
    from megatron.core.transformer.transformer_config import MLATransformerConfig

    if opt_in:
        mcompat.apply(only=["mla-softmax-scale"])
    models.initialize()
    attention = latent_attention(rotary_scaling_factor=40, mscale=0.5, mscale_all_dim=0.25)
    used = (math.sqrt(attention.core_attention.softmax_scale * 4) - 1) / (0.1 * math.log(40))
    return (
        (MLATransformerConfig.mscale, MLATransformerConfig.mscale_all_dim),
        round(used, 6),
        attention.rotary_pos_emb.mscale,
    )


def test_mla_scales():
    assert listed("mla-mscale-old") != listed("mla-mscale-new")
    expected = ((0.707, 0.707), 0.5, 0.5) if listed("mla-mscale-old") else ((1.0, 0.0), 0.25, 0.5)
    assert patched(mla_scales, opt_in=False) == expected


@pytest.mark.core("<0.15")
def test_mla_softmax_scale_can_be_aligned():
    assert patched(mla_scales, opt_in=True)[1:] == (0.25, 0.5)


def defaults():
    from megatron.core.optimizer import OptimizerConfig, _get_param_groups
    from megatron.core.transformer import TransformerConfig

    linear = torch.nn.Linear(1, 1)
    linear.ddp_config = type("Config", (), {"use_custom_fsdp": False})
    groups = _get_param_groups([linear], config=OptimizerConfig(lr=0.1), config_overrides=None)
    return {
        "moe-defaults": TransformerConfig.moe_grouped_gemm
        and TransformerConfig.moe_token_dispatcher_type == "alltoall",
        "param-groups-without-overrides": all(group["wd_mult"] == 1 for group in groups),
        "muon-tp-mode": getattr(OptimizerConfig, "muon_tp_mode", None) == "duplicated",
    }


def test_changed_defaults():
    found = patched(defaults)
    assert found == {id_: listed(id_) for id_ in found}


def prediction_heads_learn_without_labels():
    models.initialize()
    model = predicting_gpt(1)
    model(**models.batch()).sum().backward()
    gradient = model.mtp.layers[0].eh_proj.weight.grad
    return gradient is not None and gradient.any().item()


@pytest.mark.core(">=0.12")
def test_prediction_loss_without_labels():
    assert patched(prediction_heads_learn_without_labels) == listed("mtp-loss-without-labels")
