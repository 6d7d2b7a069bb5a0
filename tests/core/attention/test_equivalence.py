"""Packed batches and context parallelism against stock Megatron running the sequences one by one on one rank."""

import contextlib
import functools

import pytest
import torch

from mcompat.errors import UsageError
from mcompat.versions import matches
from tests.core.attention import batches
from tests.support import models
from tests.support.processes import patched, stock

MODELS = {
    "rope": {},
    "qk-norm": {"qk_layernorm": True},
    "interleaved": {"rotary_interleaved": True},
    "layer-scaling": {"apply_query_key_layer_scaling": True},
    "selective": {"recompute_granularity": "selective"},
    "recomputed": batches.RECOMPUTE,
    "learned": {"kind": "learned_absolute"},
    **({"mrope": {"kind": "mrope"}} if matches(">=0.12") else {}),
    **({"yarn": {"kind": "yarn"}} if matches(">=0.15") else {}),
}
ROTARY = [name for name in ("rope", "recomputed", "mrope", "yarn") if name in MODELS]


def hiding_mask():
    """Causal, with the first tokens of one row hidden as left padding is, so that some queries see nothing."""
    mask = models.batch()["attention_mask"].repeat(3, 1, 1, 1)
    mask[1, :, :, :3] = True
    return mask.to(batches.device())


def references():
    models.initialize()
    results = {name: batches.one_by_one(batches.build(**fields)) for name, fields in MODELS.items()}
    results |= {f"unpacked {name}": batches.unpacked(batches.build(**MODELS[name])) for name in ROTARY}
    return results | {"masked": batches.unpacked(batches.build(), mask=hiding_mask())}


@functools.cache
def expected():
    return stock(references)


def on_one_rank():
    models.initialize()
    results = {(name, "tight"): batches.packed(batches.build(**fields)) for name, fields in MODELS.items()}
    for name in ROTARY:
        results[name, "padded"] = batches.packed(batches.build(**MODELS[name]), multiple=8)
    results["rope", "padding counted"] = batches.packed(batches.build(), multiple=4, count_padding=True)
    causal = models.batch(length=sum(batches.LENGTHS))["attention_mask"]
    results["recomputed", "causal mask"] = batches.packed(batches.build(**batches.RECOMPUTE), mask=causal)
    return results


def on_two_context_ranks():
    models.initialize(context_parallel_size=2)

    def build(name):
        return batches.build(**MODELS[name], context_parallel_size=2)

    results = {(name, "packed"): batches.packed(build(name), multiple=4) for name in ROTARY}
    results["rope", "padding counted"] = batches.packed(build("rope"), multiple=8, count_padding=True)
    results |= {(f"unpacked {name}", "no mask"): batches.unpacked(build(name)) for name in ROTARY}
    causal = models.batch()["attention_mask"]
    results["unpacked rope", "rows of a mask"] = batches.unpacked(build("rope"), mask=batches.share(causal, -2))
    results["masked", "whole"] = batches.unpacked(build("rope"), mask=hiding_mask())
    results["masked", "rows"] = batches.unpacked(build("rope"), mask=batches.share(hiding_mask(), -2))
    return results


def check(ranks):
    for case in ranks[0]:
        print(case)
        batches.assert_same([results[case] for results in ranks], expected()[case[0]])


def test_packed_equals_one_by_one():
    check([patched(on_one_rank)])


def test_context_parallelism_equals_one_rank():
    check(patched(on_two_context_ranks, ranks=2))


def on_two_tensor_ranks():
    from megatron.core import parallel_state

    models.initialize(tensor_model_parallel_size=2)
    results = []
    for sequence_parallel in (False, True):
        model = batches.build(sequence_parallel=sequence_parallel)
        logits, gradients, indices = batches.packed(model, multiple=2)
        for name, parameter in model.named_parameters():
            if getattr(parameter, "tensor_model_parallel", False):
                parts = [torch.empty_like(gradients[name]) for _ in range(2)]
                torch.distributed.all_gather(parts, gradients[name])
                gradients[name] = torch.cat(parts, parameter.partition_dim)
            elif sequence_parallel:
                torch.distributed.all_reduce(gradients[name], group=parallel_state.get_tensor_model_parallel_group())
        results.append((logits, gradients, indices))
    return results


def test_tensor_and_sequence_parallelism_equal_one_rank():
    for results in patched(on_two_tensor_ranks, ranks=2):
        for result in results:
            batches.assert_same([result], expected()["rope"])


def unpacked_batches(fused):
    import mcompat

    if fused:
        mcompat.apply(only=["fused-attention"])
    models.initialize()
    results = {(f"unpacked {name}", ""): batches.unpacked(batches.build(**MODELS[name])) for name in ROTARY}
    results["unpacked rope", "causal"] = batches.unpacked(batches.build(), mask=models.batch()["attention_mask"])
    return results | {("masked", ""): batches.unpacked(batches.build(), mask=hiding_mask())}


def test_unpacked_batches_stay_bit_identical():
    for (name, _), result in patched(unpacked_batches, False).items():
        batches.assert_same([result], expected()[name], tolerance=0)


def test_fused_attention_equals_stock_up_to_rounding():
    results = patched(unpacked_batches, True)
    check([results])
    assert not any(torch.equal(result[0], expected()[name][0]) for (name, _), result in results.items())


def symptoms():
    models.initialize()
    with pytest.raises(AssertionError, match="Packed sequence is not supported"):
        batches.packed(batches.build(), (3, 5))
    with pytest.raises(AssertionError, match="Context parallelism is only supported"):
        batches.build(context_parallel_size=2)
    with pytest.raises(TypeError, match="k_channels"):
        batches.build("latent")


def test_stock_refuses():
    stock(symptoms)


def untold_rotary_class():
    from mcompat.patches.rotary.impl import tables as rotary

    rotary.packed_batch = contextlib.nullcontext
    models.initialize(context_parallel_size=2)
    with pytest.raises(UsageError, match="its table has 16 rows"):
        batches.packed(batches.build("mrope", context_parallel_size=2), multiple=4)


@pytest.mark.core(">=0.12,<0.21")
def test_a_multimodal_table_cut_for_one_rank_is_an_error_not_a_wrong_rotation():
    patched(untold_rotary_class, ranks=2)
