"""Options that a release accepts and then ignores, misreads or crashes on."""

import pytest
import torch

import mcompat
from mcompat.errors import UnsupportedError, UsageError
from mcompat.versions import matches
from tests.support import models
from tests.support.builders import predicting_gpt
from tests.support.examples import example
from tests.support.notices import said
from tests.support.processes import patched, stock


@example("rampup-batch-size")
def ramp(steps=(4, 4, 120), replicas=1, **keywords):
    from megatron.core import num_microbatches_calculator as calculator

    calculator.reconfigure_num_microbatches_calculator(1, steps, 16, 2, replicas, **keywords)
    seen = []
    for consumed in (0, 39, 40, 80, 119, 120, 200):
        calculator.update_num_microbatches(consumed)
        seen.append((calculator.get_current_running_global_batch_size(), calculator.get_num_microbatches()))
    calculator.destroy_num_microbatches_calculator()
    return seen


@pytest.mark.core(">=0.17")  # 0.17 has the ramp, and so confirms the values
def test_the_batch_size_ramps_up():
    right = [(size, size // 2) for size in (4, 4, 8, 12, 12, 16, 16)]
    assert patched(ramp) == patched(ramp, ["4", "4", "120"]) == right
    assert stock(ramp) == (right if matches("<0.18") else [(16, 8)] * 7)
    rounded = patched(ramp, (7, 3, 120), replicas=3, decrease_batch_size_if_needed=True)
    assert rounded == [(size, size // 6) for size in (6, 6, 6, 12, 12, 12, 12)]


@pytest.mark.core(">=0.18")
@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"steps": (4, 4)}, "a start, an increment and a number of samples"),
        ({"steps": (4, 5, 120)}, "in whole steps"),
        ({"steps": (1, 5, 120)}, "size 1 is no multiple"),
        ({"step_batch_size_schedule": "0:4"}, "pass one of them"),
    ],
)
def test_a_bad_ramp_is_named(keywords, words):
    with pytest.raises(UsageError, match=words):
        patched(ramp, **keywords)


HALF = {"bf16": True, "params_dtype": torch.bfloat16, "pipeline_dtype": torch.bfloat16}


@example("fp32-residual")
def residual_stream(skip=None):
    """A stream that bf16 cannot hold, through a layer whose branches add nothing."""
    if skip:
        mcompat.apply(skip=skip)
    models.initialize()
    model = models.gpt(models.config(**HALF, num_layers=1, fp32_residual_connection=True)).bfloat16()
    layer = model.decoder.layers[0]
    for linear in (layer.self_attention.linear_proj, layer.mlp.linear_fc2):
        linear.weight.data.zero_()
    for norm in (layer.input_layernorm, layer.pre_mlp_layernorm) if skip else ():
        norm.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
    stream = 1 + 1e-4 * torch.arange(32.0).view(2, 1, 16)
    return torch.equal(layer(stream, attention_mask=None)[0].float(), stream), str(model.config.pipeline_dtype)


def test_the_residual_stream_stays_in_fp32():
    assert patched(residual_stream) == (True, "torch.float32")
    assert patched(residual_stream, "fp32-residual")[0] == matches(">=0.17")


def assigned(own_layer=False, **fields):
    models.initialize()
    config = models.config(num_layers=1)
    vars(config).update(fields)
    spec = None
    if own_layer:
        from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

        spec = get_gpt_layer_local_spec()
        spec.module = type("OwnLayer", (spec.module,), {"__module__": "framework"})
    with said() as messages:
        models.gpt(config, spec)
    return messages


@example("assigned-fields")
@example("warn-of-differences")
@example("uninitialized-split-marks")
@example("cp-comm-type-list")
@example("global-aux-loss-absent")
def a_plain_model_is_built_in_silence():
    return assigned()


@pytest.mark.core("<0.20")
def test_a_field_of_another_release_that_is_assigned():
    name, value = ("no_rope_freq", 4) if matches("<0.13") else ("attn_logit_softcapping", 30.0)
    assert stock(assigned, **{name: value}) == []
    with pytest.raises(UnsupportedError, match=rf"{name}={value} is not supported.*0\.(13|20) or later.*assigned"):
        patched(assigned, **{name: value})
    [message] = patched(assigned, own_layer=True, **{name: value})
    assert name in message
    [message] = patched(assigned, moe_router_skip_muon=True, mtp_hsm=False, no_such_field=1, **{name: None})
    assert "moe_router_skip_muon=True" in message


def assigned_to_the_optimizer():
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    models.initialize()
    model, ddp_config, config = models.gpt(), DistributedDataParallelConfig(), OptimizerConfig(lr=0.1)
    ddp_config.reduce_scatter_with_fp32_accumulation = config.apply_wd_to_qk_layernorm = True
    with said() as messages:
        get_megatron_optimizer(config, [DistributedDataParallel(model.config, ddp_config, model)])
    return [message.split()[1] for message in messages]


@pytest.mark.core("<0.12")
def test_fields_assigned_to_the_other_configs():
    assert patched(assigned_to_the_optimizer) == [
        "reduce_scatter_with_fp32_accumulation=True",
        "apply_wd_to_qk_layernorm=True",
    ]


def late_initialisation():
    from megatron.core.tensor_parallel.layers import set_tensor_model_parallel_attributes

    models.initialize()
    weight = models.gpt(models.config(perform_initialization=False)).decoder.layers[0].mlp.linear_fc2.weight
    before = weight.tensor_model_parallel, weight.partition_dim
    set_tensor_model_parallel_attributes(weight, True, 1, 2)
    return before, weight.partition_stride


@pytest.mark.core("<0.18")
def test_a_weight_left_uninitialised_can_still_be_marked_by_its_owner():
    assert patched(late_initialisation) == ((True, 1), 2)


def communication_types(kinds, skip=()):
    mcompat.apply(skip=skip)
    models.initialize()
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    class Attention(torch.nn.Module):
        def __init__(self, cp_comm_type, **_):
            super().__init__()
            self.kind = cp_comm_type

    spec, config = get_gpt_layer_local_spec(), models.config()
    spec.submodules.self_attention, config.context_parallel_size, config.cp_comm_type = Attention, 2, kinds
    return [spec.module(config, spec.submodules, layer_number=number).self_attention.kind for number in (1, 2)]


@pytest.mark.core("<0.18")
def test_each_layer_gets_its_own_cp_comm_type():
    assert patched(communication_types, ["p2p", "a2a"]) == ["p2p", "a2a"]
    if matches("<0.17"):
        assert patched(communication_types, ["spare", "p2p", "a2a"]) == ["p2p", "a2a"]
        with pytest.raises(IndexError):
            patched(communication_types, ["p2p", "a2a"], "cp-comm-type-list")


@example("mtp-default-weight")
@example("mtp-empty-mask")
@example("mtp-loss-weights")
@example("local-attention-mtp")
def prediction_gradient(**fields):
    models.initialize()
    model, batch = predicting_gpt(1, num_layers=1, **fields), models.batch(1)
    model(**batch, labels=batch["input_ids"], loss_mask=torch.ones(1, models.LENGTH)).sum().backward()
    return model.mtp.layers[0].eh_proj.weight.grad


example("mtp-recompute", recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)(
    prediction_gradient
)


@pytest.mark.core(">=0.12,<0.16")
def test_the_prediction_loss_has_a_default_weight():
    assert torch.equal(patched(prediction_gradient, mtp_loss_scaling_factor=None), stock(prediction_gradient))
    with pytest.raises(TypeError, match="'NoneType' and 'int'"):
        stock(prediction_gradient, mtp_loss_scaling_factor=None)


@example("mla-default-scales")
def latent_scales(numerics=None):
    from megatron.core.transformer.transformer_config import MLATransformerConfig

    if numerics:
        mcompat.apply(numerics=numerics)
    models.initialize()
    configs = [models.config(MLATransformerConfig, **fields) for fields in ({}, {"mscale": 0.707})]
    return [(config.mscale, config.mscale_all_dim) for config in configs]


@pytest.mark.core("<0.15")  # 0.14 confirms the values
def test_latent_attention_gets_the_newer_defaults():
    assert patched(latent_scales, "0.21") == [(1.0, 0.0), (0.707, 0.0)]


def above_a_frozen_embedding(**fields):
    models.initialize()
    model = models.gpt(models.config(**fields))
    model.embedding.requires_grad_(False)
    model(**models.batch()).square().sum().backward()
    return model.decoder.layers[0].mlp.linear_fc1.weight.grad


def test_recomputed_layers_learn_above_a_frozen_embedding():
    fields = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    assert torch.equal(patched(above_a_frozen_embedding, **fields), stock(above_a_frozen_embedding))
    assert stock(above_a_frozen_embedding, **fields) is None


def ramp_by_its_class():
    from megatron.core.num_microbatches_calculator import RampupBatchsizeNumMicroBatchesCalculator as Calculator

    calculator = Calculator(16, 2, 1, False, 1, start_global_batch_size=4, batch_size_increment=4, ramup_samples=120)
    calculator.update(80, consistency_check=True)
    return calculator.get(), calculator.get_current_global_batch_size()


@pytest.mark.core(">=0.17")
def test_the_ramps_class_keeps_its_name():
    assert patched(ramp_by_its_class) == (6, 12)


@example("nested-rng-fork")
def draws(nested=True):
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

    tracker, drawn = CudaRNGStatesTracker(), {"a": [], "b": []}
    tracker.add("a", 1)
    tracker.add("b", 2)

    def draw(names):
        with tracker.fork(names[0]):
            drawn[names[0]].append(torch.rand((), device="cuda").item())
            if names[1:]:
                draw(names[1:])
            drawn[names[0]].append(torch.rand((), device="cuda").item())

    for names in ["aaba", "b"] if nested else "aabab":
        draw(names)
    return drawn


def test_nested_forks_draw_each_stream_in_order():
    one_after_another = stock(draws, nested=False)
    assert patched(draws) == one_after_another
    assert (stock(draws) == one_after_another) == matches(">=0.16")
