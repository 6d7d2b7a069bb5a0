"""The Triton kernels, run by Triton's interpreter, against Megatron's own steps one sequence at a time."""

import functools
import os
from unittest import mock

import pytest

from tests.core.attention import batches
from tests.support import models
from tests.support.processes import patched

pytestmark = pytest.mark.core(">=0.17")  # the rows that have Triton

LENGTHS = (7, 1, 0, 12)
NORMED = {"normalization": "RMSNorm", "qk_layernorm": True, "num_layers": 1}


def interpret_kernels():
    """Returns a list that grows with each forward launch."""
    os.environ["TRITON_INTERPRET"] = "1"
    import triton

    for name in (
        "sum",
        "max",
        "cumsum",
        "zeros",
        "zeros_like",
    ):  # compiled functions of Triton's own, imported before the switch
        setattr(triton.language, name, triton.jit(getattr(triton.language, name).fn))
        setattr(triton.language.standard, name, getattr(triton.language, name))
    triton.language.standard._pick_sum_dtype = triton.language.standard._pick_sum_dtype.fn
    from mcompat.patches.attention.impl.fused_rope_kernels import SplitNormRotate

    calls, apply = [], SplitNormRotate.apply
    SplitNormRotate.apply = lambda *args: calls.append(args) or apply(*args)
    models.initialize()
    return calls


def unfused(run, model, *args):
    with mock.patch("mcompat.patches.attention.impl.fused_rope.fits", return_value=False):
        return run(model, *args)


def fused_layers():
    calls = interpret_kernels()
    cases = [{**NORMED, "kv_channels": 12}, {**NORMED, "kind": "mrope"}, {"num_layers": 1, "num_query_groups": 1}]
    for count, fields in enumerate(cases, 1):
        result = batches.packed(batches.build(**fields), LENGTHS, multiple=2)
        batches.assert_same([result], unfused(batches.one_by_one, batches.build(**fields), LENGTHS))
        assert len(calls) == count
    result = batches.unpacked(batches.build(**NORMED))
    batches.assert_same([result], unfused(batches.unpacked, batches.build(**NORMED)))
    assert len(calls) == len(cases) + models.uses_te_spec()


def test_fused_layers_equal_megatrons_steps(each_spec):
    patched(fused_layers)


def add_hook(layer):
    layer.k_layernorm.register_forward_hook(lambda module, inputs, output: 2 * output)


def wrap_projection(layer):
    original = type(layer).get_query_key_value_tensors

    @functools.wraps(original)
    def shifted(*args, **kwargs):
        query, key, value = original(*args, **kwargs)
        return query + 1, key, value

    layer.__class__ = type("Shifted", (type(layer),), {"get_query_key_value_tensors": shifted})


def other_layers():
    calls = interpret_kernels()
    fields = [{"rotary_interleaved": True}, {"kind": "yarn"}, {"no_rope_freq": [1]}, {"attention_output_gate": True}]
    fields += [{"normalization": "LayerNorm"}]
    for more, change in [*((each, id) for each in fields), ({}, add_hook), ({}, wrap_projection)]:
        pair = [batches.build(**{**NORMED, **more}) for _ in range(2)]
        for model in pair:
            change(model.decoder.layers[0].self_attention)
        batches.assert_same([batches.packed(pair[0], LENGTHS)], batches.one_by_one(pair[1], LENGTHS))
        assert not calls


def frameworks_steps():
    """Each doubles what Megatron's step returns, which the kernel would leave out."""
    from megatron.core.models.common.embeddings import rope_utils
    from megatron.core.transformer import attention

    def doubled(original):
        def step(*args, **kwargs):
            result = original(*args, **kwargs)
            return (2 * result[0], *result[1:]) if isinstance(result, tuple) else 2 * result

        return step

    calls = interpret_kernels()
    steps = [(attention, "apply_rotary_pos_emb"), (attention.Attention, "_adjust_key_value_for_inference")]
    steps += [
        (rope_utils, name) for name in ("_apply_rotary_pos_emb_thd", "_apply_rotary_pos_emb_bshd", "_rotate_half")
    ]
    plain = unfused(batches.packed, batches.build(**NORMED), LENGTHS)[0]
    for owner, name in steps:
        with mock.patch.object(owner, name, doubled(getattr(owner, name))):
            assert (batches.packed(batches.build(**NORMED), LENGTHS)[0] - plain).abs().max() > 0.01, name
        assert not calls, name


def test_a_frameworks_own_rope_is_not_skipped():
    patched(frameworks_steps)


def test_layers_with_other_steps_keep_them(each_spec):
    patched(other_layers)
