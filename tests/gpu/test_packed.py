"""Packed batches on cuDNN's attention in fp16, against the same sequences one by one in fp32."""

import functools

import pytest
import torch

from mcompat.versions import matches
from tests.core.attention import batches
from tests.core.attention.test_own_rope import wrapped_rope
from tests.gpu import layers
from tests.support import models
from tests.support.gpu import on_gpu

LENGTHS = (30, 7, 61, 18)
FP16 = {"fp16": True, "params_dtype": torch.float16}
TOLERANCE = 1e-2


def one_by_one(kind, interleaved, lengths):
    models.initialize()
    return batches.one_by_one(layers.build(kind, rotary_interleaved=interleaved), lengths)


@functools.cache
def expected(kind, interleaved=False, lengths=LENGTHS):
    return on_gpu(one_by_one, kind, interleaved, lengths)


def packed(kind, ranks, lengths=LENGTHS, count_padding=True, **fields):
    from megatron.core.config import set_experimental_flag

    set_experimental_flag(True)  # 0.13 asks for it before it fuses latent attention's rope
    models.initialize(context_parallel_size=ranks)
    model = layers.build(kind, context_parallel_size=ranks, **FP16, **fields)
    return batches.packed(model, lengths, 4, count_padding=count_padding)


def assert_megatron_refuses(kind, **fields):
    with pytest.raises(ValueError, match=r"does not (support|work with) apply_rope_fusion"):
        on_gpu(packed, kind, 1, apply_rope_fusion=True, **fields)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
@pytest.mark.parametrize("kind", layers.KINDS)
def test_each_kind_of_rope(kind, fused, ranks):
    if fused and kind == "latent" and matches("<0.13"):
        return assert_megatron_refuses(kind)
    results = on_gpu(packed, kind, ranks, apply_rope_fusion=fused, ranks=ranks)
    assert max(layers.errors(results, expected(kind))) < TOLERANCE


def behind_a_wrapper():
    with wrapped_rope():
        return packed("mrope", 1)


@pytest.mark.core(">=0.12")
def test_multimodal_rope_behind_a_wrapper():
    assert max(layers.errors(on_gpu(behind_a_wrapper, ranks=1), expected("mrope"))) < TOLERANCE


@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
def test_interleaved_rope(fused):
    if fused and matches("<0.12"):
        return assert_megatron_refuses("rope", rotary_interleaved=True)
    results = on_gpu(packed, "rope", 1, apply_rope_fusion=fused, rotary_interleaved=True, ranks=1)
    assert max(layers.errors(results, expected("rope", True))) < TOLERANCE


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
@pytest.mark.parametrize("lengths", [LENGTHS, (32, 8, 64, 17)], ids=["all padded", "last padded"])
def test_padding_that_the_lengths_leave_out(lengths, fused, ranks):
    results = on_gpu(packed, "rope", ranks, lengths, False, apply_rope_fusion=fused, ranks=ranks)
    assert max(layers.errors(results, expected("rope", False, lengths))) < TOLERANCE
