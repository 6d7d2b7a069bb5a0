"""The backend's layers against Megatron's own on one rank. Both take their weights from their checkpoint keys."""

import functools

import pytest
import torch

from mcompat.selftest.weights import shards
from mcompat.versions import matches
from tests.core.attention import batches
from tests.core.backend import scenarios
from tests.support import models, training
from tests.support.processes import patched

# What the local layers lack. None changes a result, once a zero-centred gamma is shifted.
_LOCAL_LACKS = ("moe_grouped_gemm", "moe_router_fusion", "use_te_activation_func", "layernorm_zero_centered_gamma")
_LOCAL_LACKS += (
    *scenarios.FUSIONS,
    "cross_entropy_loss_fusion",
    "use_transformer_engine_op_fuser",
    "fused_residual_rmsnorm",
)
_ACCUMULATED = {"gradient_accumulation_fusion": True}
_SAME_NORMS = {"pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_"}
_SAME_NORMS |= {f"{part}_layernorm.": f"linear_{part}_up_proj.layer_norm_" for part in ("q", "kv")}
_SOME = pytest.mark.ci("0.11", "0.16", "0.21")
NAMES = [name for name in scenarios.MODELS if name != "window" or matches(">=0.15")]


def whole_gradients(model):
    """By checkpoint key, after Megatron's own sums over the ranks."""
    for parameter in model.parameters():
        parameter.data.copy_(parameter.main_grad)
    parts = [None] * torch.distributed.get_world_size()
    mine = [
        (
            shard.key,
            shard.global_shape,
            shard.global_offset,
            shard.data.detach()[(None,) * shard.prepend_axis_num].numpy(),
        )
        for shard in shards(model.sharded_state_dict())
    ]
    torch.distributed.all_gather_object(parts, mine)
    whole = {}
    for key, shape, offset, values in (part for rank in parts for part in rank):
        box = tuple(slice(start, start + size) for start, size in zip(offset, values.shape, strict=True))
        whole.setdefault(scenarios.renamed(key, _SAME_NORMS), torch.full(shape, torch.nan))[box] = torch.from_numpy(
            values
        )
    return whole


def step(name, layout="one", use_te=True):
    """The losses and the gradients of two micro-batches, through DDP."""
    from megatron.core.distributed import finalize_model_grads

    off = {key: False for key in _LOCAL_LACKS if key in scenarios.MODELS[name]}
    off |= {"recompute_modules": ["core_attn"]} if name == "selective" else {}
    # The local experts cannot train with biases, so the grouped ones are compared with the backend's single ones.
    model = scenarios.build(name, layout, use_te or name == "expert-biases", **(_ACCUMULATED if use_te else off))
    for key, parameter in model.named_parameters():
        if "norm" in key and key.endswith("weight"):  # some have other keys in the two specs
            parameter.data.copy_(
                torch.linspace(0.5, 1.5, len(parameter)) - int(model.config.layernorm_zero_centered_gamma)
            )
    ddp, losses = training.wrap(model)[0], []
    for seed in range(2):
        batch = models.batch(2, 16, seed)
        losses.append(ddp(**batch, labels=batch["input_ids"].roll(-1, 1), loss_mask=torch.ones(2, 16)))
        losses[-1].mean().backward()
    finalize_model_grads([ddp])
    return torch.stack(losses).detach(), whole_gradients(model)


def steps(names, *args):
    return {name: step(name, *args) for name in names}


@functools.cache
def expected(name):
    return patched(step, name, "one", False)


def assert_same(name, actual):
    torch.testing.assert_close(actual, expected(name), atol=2e-5, rtol=1e-4, msg=lambda text: f"{name}: {text}")


@pytest.mark.parametrize("name", [name if name == "fused" else pytest.param(name, marks=_SOME) for name in NAMES])
def test_one_rank_equals_the_local_layers(name):
    assert_same(name, patched(step, name))


@_SOME
@pytest.mark.parametrize(
    ("layout", "names"),
    [
        ("tp", ["gpt", "dense", "latent", "sinks"]),
        ("sp", ["gpt", "zero-centred", "grouped", "fused", "latent"]),
        ("ep", ["sequential", "fused", "expert-biases"]),
    ],
    ids=["tp", "sp", "ep"],
)
def test_two_ranks_equal_one_of_the_local_layers(layout, names):
    for name, result in patched(steps, [name for name in names if name in NAMES], layout, ranks=2)[0].items():
        assert_same(name, result)


def interleaved_pass(fusion):
    model = scenarios.build("dense", use_te=fusion, rotary_interleaved=True, apply_rope_fusion=fusion)
    assert model.config.apply_rope_fusion == fusion
    return batches.packed(model) if fusion else batches.one_by_one(model)


@pytest.mark.core(">=0.12")  # 0.11 refuses it with TransformerEngine too
def test_interleaved_rope_may_be_fused():
    ours, local = (patched(interleaved_pass, fusion) for fusion in (True, False))
    torch.testing.assert_close(ours[0], local[0], atol=2e-5, rtol=1e-4)


def types_with_an_fp32_stream(name):
    model = scenarios.build(name, bf16=True, params_dtype=torch.bfloat16, fp32_residual_connection=True)
    seen = []
    model.decoder.final_layernorm.register_forward_hook(lambda _, given, out: seen.extend([given[0].dtype, out.dtype]))
    model(**models.batch()).float().sum().backward()
    return seen


@pytest.mark.parametrize("name", ["gpt", "grouped", "latent"])
def test_a_norm_gives_its_weights_type_as_tes_does(name):
    assert patched(types_with_an_fp32_stream, name) == [torch.float32, torch.bfloat16]


def names_and_shapes():
    model = scenarios.build("grouped", num_moe_experts=2, num_layers=1, moe_shared_expert_intermediate_size=None)
    return [(name, tuple(value.shape)) for name, value in model.decoder.state_dict().items()]


def test_the_state_dict_is_tes():
    """As recorded from TransformerEngine 2.21; tests/gpu compares every model here with the real one."""
    state = [(name.removeprefix("layers.0."), shape) for name, shape in patched(names_and_shapes)]
    assert sorted(name for name, shape in state if shape == (0,)) == [
        f"{module}._extra_state"
        for module in (
            *("final_layernorm", "mlp.experts.linear_fc1", "mlp.experts.linear_fc2", "pre_mlp_layernorm"),
            *(f"self_attention.{part}" for part in ("core_attention", "k_layernorm", "linear_proj", "linear_qkv")),
            "self_attention.q_layernorm",
        )
    ]
    assert [entry for entry in state if "linear_qkv" in entry[0] or "linear_fc1" in entry[0]] == [
        ("self_attention.linear_qkv.layer_norm_weight", (64,)),
        ("self_attention.linear_qkv.weight", (128, 64)),
        ("self_attention.linear_qkv._extra_state", (0,)),
        ("mlp.experts.linear_fc1.weight0", (64, 64)),
        ("mlp.experts.linear_fc1.weight1", (64, 64)),
        ("mlp.experts.linear_fc1._extra_state", (0,)),
    ]


def interpreted(name):
    from tests.core.attention.test_fused_rope import interpret_kernels

    interpret_kernels()
    return step(name)


@pytest.mark.core(">=0.17")  # the rows that have Triton
@pytest.mark.slow
def test_the_triton_kernels_equal_the_local_layers():
    assert_same("fused", patched(interpreted, "fused"))
