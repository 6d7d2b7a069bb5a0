"""The torch backend against real TransformerEngine."""

import pytest
import torch

from mcompat.versions import matches
from tests.core.attention import batches
from tests.core.backend import kernels, scenarios
from tests.gpu import layers
from tests.support import models, training
from tests.support.gpu import on_gpu, torch_on_gpu

CASES = [(name, "one") for name in scenarios.MODELS]
CASES += [("gpt", "tp"), ("gpt", "sp"), ("dense", "sp"), ("latent", "tp"), ("latent", "sp"), ("grouped", "sp")]
CASES += [("sequential", "ep"), ("grouped", "ep"), ("fused", "ep"), ("fused", "sp"), ("mtp", "sp"), ("sinks", "sp")]


def comparable(description):
    """TransformerEngine 2.10 marks grouped experts as shards, as the backend does. 2.21 leaves it to Megatron 0.19."""
    start = {name: 2 * (".experts.linear_fc" in name and matches("<0.19")) for name in description["marks"]}
    return {**description, "marks": {name: marks[start[name] :] for name, marks in description["marks"].items()}}


def origin_of_the_linears():
    from megatron.core.extensions.transformer_engine import TELinear

    return TELinear.__base__.__module__.partition(".")[0]


def test_each_side_is_what_it_claims():
    assert (on_gpu(origin_of_the_linears), torch_on_gpu(origin_of_the_linears)) == ("transformer_engine", "mcompat")


def observe(*args):
    from megatron.core.config import set_experimental_flag

    set_experimental_flag(True)  # 0.13 asks for it before it fuses latent attention's rope
    return scenarios.observe(*args)


@pytest.mark.parametrize(("name", "layout"), [case for case in CASES if case[0] in scenarios.MODELS])
def test_keys_outputs_and_gradients_are_tes(name, layout):
    ranks = 1 if layout == "one" else 2
    theirs = on_gpu(observe, name, layout, ranks=ranks)
    ours = torch_on_gpu(observe, name, layout, [rank["state"] for rank in theirs], ranks=ranks)
    for mine, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(mine["numbers"], expected["numbers"], atol=1e-5, rtol=1e-4)
        assert comparable(mine["description"]) == comparable(expected["description"])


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


@pytest.mark.parametrize(("width", "dtype"), [(128, torch.bfloat16), (64, torch.float16)], ids=["128-bf16", "64-fp16"])
@pytest.mark.parametrize("rule", kernels.RULES)
def test_the_triton_attention_follows_each_rule(rule, width, dtype):
    lengths = (1, 700, 0, 128, 127, 129, 2, 1025)
    assert max(torch_on_gpu(kernels.errors, rule, lengths, width, dtype, "cuda")) < torch.finfo(dtype).eps


def outputs_before_a_sequence_of_nan():
    from mcompat.patches.attention.impl import layout, scores, segment_kernels

    segments = layout.Layout([layout.Slot(0, 70, 70), layout.Slot(70, 90, 90)], None, "cuda").segments(True)
    values = torch.randn(160, 2, 128, dtype=torch.bfloat16, device="cuda")
    values[70:] = torch.nan
    output = segment_kernels.attend(*[values.requires_grad_()] * 3, segments, scores.Rule(True, 0.1, 0.0))
    return output[:70].detach().cpu(), torch.autograd.grad(output, values, values.detach())[0][:70].cpu()


def test_the_triton_attention_reads_nothing_of_the_next_sequence():
    assert all(tensor.isfinite().all() for tensor in torch_on_gpu(outputs_before_a_sequence_of_nan))


def train(name, layout, distributed, save=None, load=None):
    """The losses of steps 3 to 5 of a run that either takes the first two and saves, or loads them."""
    from megatron.core import dist_checkpointing
    from megatron.core.distributed import finalize_model_grads

    model = scenarios.build(name, layout, gradient_accumulation_fusion=True)
    (ddp, optimizer), losses = training.wrap(model, distributed), []

    def request(**options):
        weights = model.sharded_state_dict()
        return {"model": weights, "optimizer": optimizer.sharded_state_dict(weights, **options)}

    if load:
        state = dist_checkpointing.load(request(is_loading=True), load, strict="raise_all")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    for step in range(2 if load else 0, 5):
        if step == 2 and save:
            dist_checkpointing.save(request(), save)
        batch = {key: value.cuda() for key, value in models.batch(2, 16, step).items()}
        ddp.zero_grad_buffer()
        optimizer.zero_grad()
        losses.append(training.next_token_losses(ddp, batch).mean())
        losses[-1].backward()
        finalize_model_grads([ddp])
        optimizer.step()
    return [loss.item() for loss in losses[-3:]]


@pytest.mark.parametrize("saver", ["te", "torch"])
@pytest.mark.parametrize(
    ("name", "layout", "distributed"), [("gpt", "one", False), ("latent", "one", True), ("grouped", "ep", True)]
)
def test_a_checkpoint_with_its_optimizer_goes_to_the_other(name, layout, distributed, saver, tmp_path):
    first, second = (on_gpu, torch_on_gpu) if saver == "te" else (torch_on_gpu, on_gpu)
    job, ranks = (train, name, layout, distributed), 1 if layout == "one" else 2
    expected = first(*job, save=str(tmp_path), ranks=ranks)[0]
    assert second(*job, load=str(tmp_path), ranks=ranks)[0] == pytest.approx(expected, abs=1e-4)


def bf16_steps(name, fp32_buffer):
    """The gradient norms of three clipped steps, the last gradients, and what the optimizer holds afterwards."""
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    model, norms = scenarios.build(name, "one", gradient_accumulation_fusion=True, **layers.BF16), []
    ddp = DistributedDataParallel(model.config, DistributedDataParallelConfig(grad_reduce_in_fp32=fp32_buffer), model)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-3, clip_grad=0.1, **layers.BF16), [ddp])
    for step in range(3):
        ddp.zero_grad_buffer()
        optimizer.zero_grad()
        for seed in (step, step + 3):
            batch = {key: value.cuda() for key, value in models.batch(2, 16, seed).items()}
            training.next_token_losses(ddp, batch).mean().backward()
        norms.append(float(optimizer.step()[1]))
    adam = getattr(optimizer, "chained_optimizers", [optimizer])[0].optimizer
    counts = {(state["step"].item(), state["step"].device.type) for state in adam.state.values() if "step" in state}
    gradients = torch.cat([parameter.main_grad.flatten().float().cpu() for parameter in model.parameters()])
    return norms, gradients, counts, {group.get("fused") for group in adam.param_groups}


@pytest.mark.parametrize("fp32_buffer", [True, False])
@pytest.mark.parametrize("name", ["dense", "grouped"])
def test_bf16_steps_with_clipping_follow_tes(name, fp32_buffer):
    theirs, ours = (run(bf16_steps, name, fp32_buffer) for run in (on_gpu, torch_on_gpu))
    assert ours[0] == pytest.approx(theirs[0], rel=0.03) and min(ours[0]) > 0.1
    assert (ours[1] - theirs[1]).norm() < 0.1 * theirs[1].norm()
    assert ours[2:] == ({(3, "cpu")}, {None})
