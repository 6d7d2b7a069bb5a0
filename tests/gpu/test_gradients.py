"""The main cells of the sweep with TransformerEngine's layers and optimizer, on two NCCL ranks, in fp32."""

import functools

import pytest
import torch

import mcompat
from mcompat.versions import matches
from tests.core.gradients.test_splits import differing, gradients, latent_gpt
from tests.support import models
from tests.support.gpu import on_gpu
from tests.support.notices import said
from tests.support.processes import LAYERS
from tests.sweep.cells import cell
from tests.sweep.run import expected_outcome, sweep

MAIN = (
    "sp+aux_loss+z-loss+per-token+clip+distributed-optimizer+uninitialized",
    "sp+mtp+tied+qk-norm+biases+recompute-uniform",
    "sp+value-head+recompute-modules",
    "etp-below-tp+seq_aux_loss+clip+shared-expert",
    "ep+capacity+expert-bias+distributed-optimizer+recompute-block",
    "ep+three-values+empty-mask+recompute-uneven",
    "vpp+tied+overlap",
    "vpp+aux_loss+per-token+uneven-mask",
    "cp+aux_loss+z-loss",
    "cp+mtp+per-token+uneven-mask",
    "cp+mtp+packed-with-gaps+empty-mask+recompute-uniform",
)


def test_the_main_cells():
    verdicts = sweep([cell(*name.split("+")) for name in MAIN], on_gpu, "0.21")
    print(*(f"{case.name}: {verdict[:2]}" for case, verdict in verdicts.items()), sep="\n")
    assert {case.name: verdict for case, verdict in verdicts.items() if verdict.outcome != expected_outcome(case)} == {}


@pytest.mark.core("<0.19")
def test_the_gradient_norm_leaves_out_grouped_experts_without_the_patch():
    [verdict] = sweep([cell("sp", "aux_loss")], on_gpu, "0.21", skip="expert-gradient-groups").values()
    assert verdict.outcome == "wrong" and verdict.detail.endswith("the gradient norm")


@pytest.mark.core(">=0.20")  # earlier releases lose it only with apex
def test_a_tied_embedding_keeps_both_gradients_under_fusion():
    case, launch = cell("pp", "mtp", "tied"), functools.partial(on_gpu, env={LAYERS: "te"})  # with the fusions
    before, after = (sweep([case], launch, "0.21", skip)[case] for skip in ("tied-fused-gradient", ()))
    assert (before.outcome, after.outcome) == ("wrong", "agrees"), (before, after)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_latent_attention_under_tensor_parallelism(sequence_parallel):
    build = functools.partial(latent_gpt, "get_gpt_layer_with_transformer_engine_spec")
    whole, split = on_gpu(gradients, build, 1, ranks=2)[0], {"sequence_parallel": sequence_parallel, "ranks": 2}
    unpatched = differing(whole, on_gpu(gradients, build, 2, "mla-tensor-parallel-gradients", **split))
    assert differing(whole, on_gpu(gradients, build, 2, **split)) == set()
    assert bool(unpatched) == (matches("<0.14") or not sequence_parallel)


def stream_types():
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec

    mcompat.apply(numerics="0.21")
    models.initialize()
    config = models.config(hidden_size=64, bf16=True, params_dtype=torch.bfloat16, fp32_residual_connection=True)
    model, seen = models.gpt(config, get_gpt_layer_with_transformer_engine_spec()).cuda(), []
    for layer in model.decoder.layers:
        layer.register_forward_hook(lambda _, __, outputs: seen.append(outputs[0].dtype))
    model(**{name: tensor.cuda() for name, tensor in models.batch().items()}).float().sum().backward()
    return seen


def test_the_residual_stream_stays_in_fp32():
    assert on_gpu(stream_types, ranks=2)[0] == [torch.float32] * 2


def told_without_waiting():
    from mcompat.patches._noticing import corrected_if

    counts = []
    for flags in ([False, False], [True, False]):
        with said() as messages:
            for flag in flags:
                corrected_if(torch.tensor(flag, device="cuda"), "some-patch", "something would go wrong")
                torch.cuda.synchronize()
        counts.append(len(messages))
    return counts


def test_a_correction_that_only_the_gpu_sees_is_told():
    assert on_gpu(told_without_waiting, ranks=2)[0] == [0, 1]
