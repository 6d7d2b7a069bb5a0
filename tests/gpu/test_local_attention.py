"""The local attention's GPU kernels against stock Megatron and a float64 softmax."""

import collections

import pytest
import torch

from mcompat.versions import matches
from tests.core.attention import batches, segments
from tests.support import models
from tests.support.gpu import on_gpu

LENGTHS = (0, 300, 1, 0, 129, 64, 2, 0)
SIZE = {"hidden_size": 64, "normalization": "RMSNorm", "qk_layernorm": True}
BF16 = {"bf16": True, "params_dtype": torch.bfloat16}
MODELS = {
    "qk-norm": SIZE,
    "no qk-norm": {**SIZE, "qk_layernorm": False},
    "interleaved": {**SIZE, "rotary_interleaved": True},
    "selective": {**SIZE, "recompute_granularity": "selective"},
    "recomputed": {**SIZE, **batches.RECOMPUTE},
    "latent": {"kind": "latent"},
    **({"mrope": {**SIZE, "kind": "mrope"}} if matches(">=0.12") else {}),
}


def worst(result, expected):
    """The larger of the relative errors of the logits and of all gradients together."""
    logits, gradients = (torch.cat([each.flatten() for each in group]) for group in ([result[0]], result[1].values()))
    wanted = torch.cat([each.flatten() for each in expected[1].values()])
    pairs = ((logits, expected[0].flatten()), (gradients, wanted))
    return torch.stack([(ours - theirs).norm() / theirs.norm() for ours, theirs in pairs]).max().item()


def whole_models():
    import mcompat

    models.initialize()
    errors = {}
    for name, fields in MODELS.items():
        exact = batches.one_by_one(batches.build(**fields), LENGTHS)
        errors[name] = {"stock bf16": worst(batches.one_by_one(batches.build(**fields, **BF16), LENGTHS), exact)}
        for multiple in (1, 8):
            errors[name][f"fp32 {multiple}"] = worst(batches.packed(batches.build(**fields), LENGTHS, multiple), exact)
            result = batches.packed(batches.build(**fields, **BF16), LENGTHS, multiple)
            errors[name][f"bf16 {multiple}"] = worst(result, exact)

    model, rows = batches.build(**SIZE, **BF16, num_layers=4), torch.cat(batches.sequences(LENGTHS), -1)[None]
    packing = batches.params(LENGTHS)
    model(rows[:, 0], rows[:, 1], None, packed_seq_params=packing).sum().backward()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.cuda.set_sync_debug_mode("error")
        model(rows[:, 0], rows[:, 1], None, packed_seq_params=packing).sum().backward()
        torch.cuda.set_sync_debug_mode("default")
    calls = collections.Counter(event.name for event in profile.events())

    exact = batches.unpacked(batches.build(**SIZE), 200)
    errors["unpacked"] = {"stock bf16": worst(batches.unpacked(batches.build(**SIZE, **BF16), 200), exact)}
    mcompat.apply(only=["fused-attention"])
    errors["unpacked"]["fp32"] = worst(batches.unpacked(batches.build(**SIZE), 200), exact)
    errors["unpacked"]["bf16"] = worst(batches.unpacked(batches.build(**SIZE, **BF16), 200), exact)
    return errors, calls


def test_models_equal_one_by_one_without_waiting_for_the_device():
    errors, calls = on_gpu(whole_models, alone=True)
    for name, by_case in errors.items():
        print(name, {case: f"{error:.1e}" for case, error in by_case.items()})
    for name, by_case in errors.items():
        for case, error in by_case.items():
            assert error < (1e-4 if "fp32" in case else 1.5 * by_case["stock bf16"]), (name, case)
    assert calls["aten::_flash_attention_forward"] == calls["SplitNormRotate"] == 4


def two_context_ranks():
    models.initialize()
    from megatron.core import parallel_state

    cases = {name: MODELS[name] for name in ("qk-norm", "mrope") if name in MODELS}
    exact = {name: batches.one_by_one(batches.build(**fields), LENGTHS) for name, fields in cases.items()}
    parallel_state.destroy_model_parallel()
    models.initialize(context_parallel_size=2)
    built = {name: batches.build(**fields, context_parallel_size=2) for name, fields in cases.items()}
    return exact, {name: batches.packed(model, LENGTHS, 4) for name, model in built.items()}


def test_two_context_ranks_that_share_the_card_equal_one():
    (exact, first), (_, second) = on_gpu(two_context_ranks, ranks=2)
    for name in exact:
        batches.assert_same([first[name], second[name]], exact[name], tolerance=5e-4)


def kernel_errors():
    device, errors = torch.device("cuda", 0), {}
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        for causal in (True, False):
            for ranks, multiple in ((1, 1), (1, 8), (2, 4), (4, 8)):
                for lengths in (LENGTHS, (1, 1, 0, 1), (1,), (1000, 3)):
                    for heads, widths in (((16, 8), (128, 128)), ((4, 1), (12, 6)), ((2, 2), (192, 128))):
                        case = (lengths, multiple, ranks, causal, dtype, device, heads, widths)
                        errors[case] = segments.worst_error(*case)
    return errors


def test_kernels_equal_a_float64_softmax():
    limits = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 5e-5}
    errors = on_gpu(kernel_errors)
    print({dtype: max(error for case, error in errors.items() if dtype in case) for dtype in limits})
    assert {case: error for case, error in errors.items() if not error < limits[case[4]]} == {}


def dropout_products():
    from mcompat.patches.attention.impl import kernels
    from mcompat.patches.attention.impl.layout import Layout, Slot
    from mcompat.patches.attention.impl.scores import Rule

    spans = Layout([Slot(0, 300, 300), Slot(300, 1, 1), Slot(301, 99, 99)], None, "cuda").segments(True)
    query, key, value = (torch.randn(400, heads, 64, device="cuda").half().requires_grad_() for heads in (4, 2, 2))
    plain, dropped = (kernels.attend(query, key, value, spans, Rule(True, 0.125, p)) for p in (0.0, 0.5))
    (gradient,) = torch.autograd.grad(dropped, value, dropped)
    pairs = ((plain, plain), (dropped, dropped), (gradient, value))
    return [(left.double() * right).sum().item() for left, right in pairs]


def test_kernels_drop_the_same_scores_forward_and_backward():
    plain, dropped, through_gradient = on_gpu(dropout_products)
    assert dropped > 1.3 * plain
    assert through_gradient == pytest.approx(dropped, rel=1e-3)  # the output is linear in the values
