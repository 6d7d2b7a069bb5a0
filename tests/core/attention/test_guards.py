"""Malformed batches, refused features, and what the packed path may cost. Each test is one process, to spare CI."""

import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mcompat.errors import UnsupportedError, UsageError
from mcompat.versions import matches
from tests.core.attention import batches
from tests.support import models
from tests.support.processes import patched, stock

TOKENS = torch.arange(8)[None]


def run(model, params, tokens=TOKENS, mask=None, **keywords):
    return model(tokens, tokens, mask, packed_seq_params=params, **keywords)


def core_of(model):
    return model.decoder.layers[0].self_attention.core_attention


def both(values, suffix=""):
    values = values if values is None or isinstance(values, tuple) else torch.as_tensor(values)
    return {f"cu_seqlens_q{suffix}": values, f"cu_seqlens_kv{suffix}": values}


MALFORMED = [
    (both([1, 3, 8]), "must start at 0, not 1"),
    (both([0, 5, 3, 8]), "falls from 5 to 3 at sequence 1"),
    (both([0, 3, 7]), "ends at 7 tokens, but the batch has 8"),
    (both([0, 4, 9]), "ends at 9 tokens, but the batch has 8"),
    (both([0, 0]), "holds no tokens"),
    (both([0.0, 3.0, 8.0]), "integer tensor of two or more boundaries, not torch.float32"),
    (both([[0, 3, 8]]), "shape (1, 3)"),
    (both([0]), "shape (1,)"),
    (both((0, 3, 8)), "not tuple"),
    (both(None), "not NoneType"),
    (both([0, 8], "_padded"), "cu_seqlens_q_padded has 2 boundaries, but cu_seqlens_q has 3"),
    (both([0, 2, 8], "_padded"), "sequence 0 has 3 tokens, but cu_seqlens_q_padded leaves it room for 2"),
    ({"max_seqlen_kv": 4}, "max_seqlen_kv is 4, but a sequence has 5 tokens"),
]


def malformed():
    models.initialize()
    for model in (batches.build(), batches.build("learned_absolute")):
        for fields, message in MALFORMED:
            with pytest.raises(UsageError, match=re.escape(message)):
                run(model, batches.params([3, 5], **fields))
        with pytest.raises(UsageError, match="has 2 rows"):
            run(model, batches.params([3, 5]), TOKENS.repeat(2, 1))
    layer, table = batches.build().decoder.layers[0].self_attention, torch.zeros(4, 1, 1, 16)
    with pytest.raises(UsageError, match="table has 4 rows, but a packed sequence has 5"):
        layer(torch.zeros(8, 1, 16), None, rotary_pos_emb=table, packed_seq_params=batches.params([3, 5]))


def test_malformed_boundaries_are_named():
    patched(malformed)


def refused():
    from megatron.core.inference_params import InferenceParams
    from megatron.core.transformer.enums import AttnMaskType

    models.initialize()
    model, params, heads = batches.build(), batches.params([3, 5]), torch.zeros(8, 4, 16)
    mask = torch.zeros(1, 1, 8, 8, dtype=torch.bool)
    mask[..., 5, 4] = True
    prefix = torch.ones_like(mask).triu(1)
    prefix[..., 3, 4] = False
    calls = {
        "qkv_format='bshd'": lambda: run(model, batches.params([3, 5], qkv_format="bshd")),
        "cu_seqlens_kv": lambda: run(model, batches.params([3, 5], cu_seqlens_kv=torch.tensor([0, 4, 8]))),
        "attention_mask that hides": lambda: run(model, params, mask=mask),
        "shows later": lambda: run(model, params, mask=prefix),
        "KV cache": lambda: run(model, params, inference_params=InferenceParams(1, 8)),
        "attention_bias": lambda: core_of(model)(heads, heads, heads, None, None, mask, params),
        "arbitrary": lambda: core_of(model)(heads, heads, heads, None, AttnMaskType.arbitrary, None, params),
    }
    if matches(">=0.15"):
        calls["window_size"] = lambda: run(batches.build(window_size=(2, 0)), params)
        calls["softmax_type='off-by-one'"] = lambda: run(batches.build(softmax_type="off-by-one"), params)
    if matches(">=0.21"):
        calls["attn_logit_softcapping"] = lambda: run(batches.build(attn_logit_softcapping=5.0), params)
    for name, call in calls.items():
        with pytest.raises(UnsupportedError, match=name):
            call()


def test_what_is_not_implemented_is_refused_by_name():
    patched(refused)


def refused_on_two_ranks():
    models.initialize(context_parallel_size=2)
    model = batches.build(context_parallel_size=2)
    with pytest.raises(UsageError, match=r"sequence 0 has 6 tokens.*multiple of 4"):
        run(model, batches.params([6, 10]))
    with pytest.raises(UsageError, match="or 4 for each context-parallel rank, but the batch has 8"):
        run(model, batches.params([4, 4]))
    with pytest.raises(UsageError, match="8 queries attend to 16 keys"):
        run(model, None, mask=torch.zeros(1, 1, 8, 8, dtype=torch.bool))
    with pytest.raises(UnsupportedError, match="KV cache"):
        core_of(model)(torch.zeros(1, 1, 4, 16), *torch.zeros(2, 8, 1, 2, 16), None)
    if matches(">=0.12"):
        model = batches.build("mrope", context_parallel_size=2)
        with pytest.raises(UsageError, match="position_ids for all 16 tokens"):
            model(TOKENS, TOKENS.expand(3, 1, 8), None, packed_seq_params=batches.params([8, 8]))


def test_context_parallelism_names_what_it_cannot_share_out():
    patched(refused_on_two_ranks, ranks=2)


class Operators(TorchDispatchMode):
    """Records each operator's name and its largest output."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.names.append(function.__name__)
        tensors = [each for each in (result if isinstance(result, tuple) else [result]) if torch.is_tensor(each)]
        self.largest = max([self.largest, *(tensor.numel() for tensor in tensors)])
        return result


def costs():
    from megatron.core.transformer import attention

    models.initialize()
    reads, rope_operators = [], []
    tolist, rotate = torch.Tensor.tolist, attention.apply_rotary_pos_emb
    torch.Tensor.tolist = lambda tensor: reads.append(tensor) or tolist(tensor)
    recomputed = batches.build(num_layers=3, **batches.RECOMPUTE)
    with Operators() as long_batch:
        batches.packed(recomputed, (500, 3))

    def counted(*args, **kwargs):
        with Operators() as operators:
            result = rotate(*args, **kwargs)
        rope_operators.append(len(operators.names))
        return result

    boundary_reads = len(reads)
    attention.apply_rotary_pos_emb = counted
    for lengths in ([3, 5], [1] * 8):
        run(batches.build(), batches.params(lengths))
    return boundary_reads, long_batch.names, long_batch.largest, rope_operators


def test_costs_grow_with_tokens_not_with_layers_sequences_or_pairs():
    reads, names, largest, rope_operators = patched(costs)
    assert reads == 1
    assert not [name for name in names if "_local_scalar_dense" in name]
    assert largest <= 503 * 128  # the QKV projection; one head's scores would be 500 * 500
    assert rope_operators[:4] == rope_operators[4:]


def reuse_boundaries():
    models.initialize()
    model = batches.build()
    for mode in (torch.inference_mode, torch.enable_grad):
        with mode():
            params = batches.params([3, 5])
            before = run(model, params)
            params.cu_seqlens_q[1] = params.cu_seqlens_kv[1] = 5
            after = run(model, params)
            assert torch.equal(after, run(model, batches.params([5, 3])))
            assert not torch.allclose(after, before)
    assert not vars(params.cu_seqlens_q)


def test_boundaries_changed_in_place_are_read_again():
    patched(reuse_boundaries)


def with_dropout():
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

    models.initialize()
    results = []
    for fields in ({}, batches.RECOMPUTE, {"recompute_granularity": "selective"}):
        model = batches.build(attention_dropout=0.5, **fields)
        model_parallel_cuda_manual_seed(1)
        results.append(batches.packed(model))
    model.zero_grad()
    return results, batches.packed(model.eval()), batches.one_by_one(batches.build())


def test_dropout_is_replayed_by_recomputation_and_off_in_evaluation():
    (first, *recomputed), evaluated, plain = patched(with_dropout)
    for result in recomputed:
        batches.assert_same([result], first)
    batches.assert_same([evaluated], plain)
    assert not torch.allclose(first[0], plain[0], atol=1e-3)


def another_core_attention():
    models.initialize()
    model, params, seen = batches.build(), batches.params([3, 5]), []

    class Other(torch.nn.Module):
        def forward(self, query, *args, packed_seq_params, **kwargs):
            seen.append((query.detach(), packed_seq_params is params))
            return query

    for layer in model.decoder.layers:
        layer.self_attention.core_attention = Other()
    run(model, params)
    return seen


def test_another_core_attention_gets_what_stock_megatron_gives_it():
    for (query, same_params), (expected, _) in zip(
        patched(another_core_attention), stock(another_core_attention), strict=True
    ):
        assert same_params
        assert torch.equal(query, expected)
