"""Three training steps with each option on TransformerEngine: right when patched, and unharmed by the patches."""

import functools

import pytest
import torch

from mcompat.versions import matches
from tests.checkpoints import job
from tests.checkpoints.with_te import TRUSTED
from tests.core.attention import batches
from tests.gpu import layers
from tests.support import models, training
from tests.support.gpu import on_gpu, stock_on_gpu

LENGTHS = (32, 8, 64, 24)
EXPERTS = {"num_moe_experts": 4, "moe_ffn_hidden_size": 64, "moe_token_dispatcher_type": "alltoall"}
SHARED = {**EXPERTS, "moe_shared_expert_intermediate_size": 96}
SELECTIVE = {"recompute_granularity": "selective"}
AWARE = {"distributed_optimizer": True, "use_precision_aware_optimizer": True}

# Each case's options for the model and the optimizer, and the case whose losses it must come near.
CASES = {
    "dense": ({}, {}, None),
    "packed": ({"packed": True}, {}, None),
    "fused rope": ({"apply_rope_fusion": True}, {}, "dense"),
    "packed, fused rope": ({"packed": True, "apply_rope_fusion": True}, {}, "packed"),
    "fused activation": ({"bias_activation_fusion": True, "bias_dropout_fusion": True}, {}, "dense"),
    "fused gradient sum": ({"gradient_accumulation_fusion": True}, {}, "dense"),
    "recomputed": (batches.RECOMPUTE, {}, "dense"),
    "selective": (SELECTIVE, {}, "dense"),
    "recomputed by name": ({**SELECTIVE, "recompute_modules": ["core_attn"]}, {}, "dense"),
    "window": ({"window_size": (15, 0)}, {}, None),
    "zero-centred norms": ({"layernorm_zero_centered_gamma": True}, {}, None),
    "latent": ({"kind": "latent"}, {}, None),
    "experts": (EXPERTS, {}, None),
    "grouped experts": ({**EXPERTS, "moe_grouped_gemm": True}, {}, "experts"),
    "fused permute": ({**EXPERTS, "moe_grouped_gemm": True, "moe_permute_fusion": True}, {}, "experts"),
    "fp32 router": ({**EXPERTS, "moe_router_dtype": "fp32"}, {}, "experts"),
    "fp32 router, fused permute": ({**EXPERTS, "moe_router_dtype": "fp32", "moe_permute_fusion": True}, {}, "experts"),
    "shared expert": (SHARED, {}, None),
    "gated shared expert": ({**SHARED, "moe_shared_expert_gate": True}, {}, None),
    "fp8": ({"fp8": "hybrid"}, {}, "dense"),
    "distributed optimizer": ({}, {"distributed_optimizer": True}, "dense"),
    "precision-aware": ({}, AWARE, "dense"),
    "whole master weights": ({}, {**AWARE, "store_param_remainders": False}, "dense"),
    "critic": ({"critic": True}, {}, None),
}
if matches(">=0.12"):
    CASES["multimodal"] = ({"kind": "mrope"}, {}, None)
    CASES["offloaded"] = ({}, {**AWARE, "optimizer_cpu_offload": True, "optimizer_offload_fraction": 0.5}, "dense")

# Unpatched, these run and are wrong.
WRONG = {"precision-aware": "==0.13.*", "whole master weights": "==0.13.*"}


def losses_of(model, packed, critic):
    rows = torch.cat(batches.sequences(LENGTHS), -1)[None] if packed else torch.stack(batches.sequences([64, 64]))
    positions = rows[:, 1:4].transpose(0, 1) if getattr(model.config, "mrope_section", None) else rows[:, 1]
    output = model(rows[:, 0], positions, None, packed_seq_params=batches.params(LENGTHS) if packed else None).float()
    if critic:
        return (output[..., 0] - rows[:, 1] / 32).square().mean()
    return torch.nn.functional.cross_entropy(output.flatten(0, 1), rows[:, 1].flatten())


def train(name):
    """The losses, and the weights afterwards."""
    import mcompat

    models.initialize()
    fields = dict(CASES[name][0])
    packed, critic = fields.pop("packed", False), fields.pop("critic", False)
    spec = functools.partial(batches.te_spec, moe_grouped_gemm=fields.get("moe_grouped_gemm", False))
    model = layers.build(layers=spec, **layers.BF16, **fields)
    if critic:
        models.seed_weights(mcompat.attach_value_head(model))
    ddp, optimizer = training.wrap(model, lr=1e-3, **layers.BF16, **CASES[name][1])
    losses = []
    for _ in range(3):
        ddp.zero_grad_buffer()
        optimizer.zero_grad()
        model.set_is_first_microbatch()
        loss = losses_of(ddp, packed, critic)
        loss.backward()
        model.config.finalize_model_grads_func([ddp])
        optimizer.step()
        losses.append(loss.item())
    return losses, {key: parameter.detach().cpu() for key, parameter in model.named_parameters()}


@functools.cache
def patched(name):
    return on_gpu(train, name)


@pytest.mark.parametrize("name", CASES)
def test_it_trains(name):
    losses, like = patched(name)[0], CASES[name][2]
    assert losses[2] < losses[0] - 0.05
    if like:
        assert losses == pytest.approx(patched(like)[0], abs=0.15 if name == "fp8" else 0.03)


def test_what_runs_unpatched_is_bit_identical():
    compared, differing = [], []
    for name in (name for name in CASES if not matches(WRONG.get(name, "<0"))):
        try:
            losses, weights = stock_on_gpu(train, name)
        except Exception as error:
            print(f"unpatched, {name}: {str(error)[:100]}")
            continue
        compared.append(name)
        ours, our_weights = patched(name)
        if losses != ours or not all(torch.equal(our_weights[key], weight) for key, weight in weights.items()):
            differing.append(name)
    print(f"{len(compared)} of {len(CASES)} run rightly unpatched")
    assert len(compared) > len(CASES) / 2
    assert differing == []


def master_weights(remainders):
    models.initialize()
    ddp, optimizer = training.wrap(
        layers.build(**layers.BF16), **layers.BF16, **AWARE, store_param_remainders=remainders
    )
    losses_of(ddp, False, False).backward()
    optimizer.step()
    adam = getattr(optimizer, "chained_optimizers", [optimizer])[0].optimizer
    return {state["master_param"].dtype for state in adam.state.values()}


@pytest.mark.parametrize(("remainders", "dtype"), [(True, torch.int16), (False, torch.float32)])
def test_master_weights_are_kept_as_asked(remainders, dtype):
    assert on_gpu(master_weights, remainders) == {dtype}


def block_and_its_layers_in_fp8():
    from megatron.core.fp8_utils import get_fp8_context

    models.initialize()
    first, second = (layers.build(**layers.BF16, fp8="hybrid").decoder for _ in range(2))
    given = hidden = torch.randn(64, 2, 128, dtype=torch.bfloat16, device="cuda")
    with get_fp8_context(second.config):  # as a framework's own block does
        for layer in second.layers:
            hidden, _ = layer(hidden, None)
    return first(given, None).detach().cpu(), second.final_layernorm(hidden).detach().cpu()


def test_a_frameworks_fp8_context_is_the_blocks_own():
    assert torch.equal(*on_gpu(block_and_its_layers_in_fp8))


def attention_scales_saved_and_loaded(folder):
    from megatron.core import dist_checkpointing

    def scales(model):
        state = model.decoder.layers[1].self_attention.core_attention.fp8_meta.get("scaling_fwd")
        return state and state.scale.tolist()

    models.initialize()
    fields = {"fp8": "hybrid", "fp8_dot_product_attention": True, "kv_channels": 128}  # the width that cuDNN trains
    first, second = (layers.build(**layers.BF16, **fields) for _ in range(2))
    rows = torch.stack(batches.sequences([128, 128]))
    first(rows[:, 0], rows[:, 1], None)
    with job.forking():
        dist_checkpointing.save(first.sharded_state_dict(), folder)
    second.load_state_dict(dist_checkpointing.load(second.sharded_state_dict(), folder), strict=False)
    return scales(first), scales(second)


def test_the_attentions_fp8_scales_are_resumed(tmp_path):
    env = {**TRUSTED, "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "1"}  # cuDNN's FP8 attention is not deterministic
    saved, loaded = on_gpu(attention_scales_saved_and_loaded, str(tmp_path), env=env)
    assert loaded == saved and set(saved) != {1.0}
