"""The backend's attention and rope: packed, on two context ranks and with a cache, against whole single sequences."""

import functools

import pytest
import torch

from mcompat.errors import UsageError
from mcompat.versions import matches
from tests.core.attention import batches, test_equivalence
from tests.core.attention.test_fused_rope import interpret_kernels
from tests.core.backend import kernels, scenarios
from tests.support import models
from tests.support.processes import patched, stock

KINDS = {name: fields for name, fields in test_equivalence.MODELS.items() if name != "layer-scaling"}
KINDS |= {f"fused {name}": {**KINDS[name], "apply_rope_fusion": True} for name in test_equivalence.ROTARY}
RULES = [name for name in ("window", "sinks", "off-by-one", "latent", "fused-latent") if name in scenarios.MODELS]
_FUSED_NAMES = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}


def with_te_names(result):
    return result[0], {scenarios.renamed(name, _FUSED_NAMES): gradient for name, gradient in result[1].items()}


def ways(build, ranks):
    return {
        "packed": batches.packed(build(), multiple=1 if ranks == 1 else 4),
        "padding counted": batches.packed(build(), multiple=8, count_padding=True),
        "unpacked": batches.unpacked(build()),
    }


def each_kind(ranks):
    models.initialize(context_parallel_size=ranks)
    build = functools.partial(batches.build, layers=batches.te_spec, context_parallel_size=ranks)
    return {name: ways(functools.partial(build, **fields), ranks) for name, fields in KINDS.items()}


def singly(builders):
    return {name: (batches.one_by_one(build()), batches.unpacked(build())) for name, build in builders.items()}


def each_kind_on_local_layers():
    models.initialize()
    return singly({name: functools.partial(batches.build, **KINDS[name]) for name in KINDS if "fused" not in name})


def check(results, expected):
    for name, cases in results[0].items():
        for way in cases:
            print(name, way)
            batches.assert_same([rank[name][way] for rank in results], expected(name)[way == "unpacked"])


_RANKS = pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.ci("0.11", "0.16", "0.21"))])


@pytest.mark.ci("0.11", "0.12", "0.16", "0.21")
@_RANKS
def test_each_kind_of_rope_equals_stock_megatron(ranks):
    expected = stock(each_kind_on_local_layers)
    results = patched(each_kind, ranks, ranks=ranks)
    check(results, lambda name: [with_te_names(result) for result in expected[name.removeprefix("fused ")]])


def each_rule(ranks):
    layout = "one" if ranks == 1 else "cp"
    return {name: ways(functools.partial(scenarios.build, name, layout), ranks) for name in RULES}


def each_rule_singly():
    return singly({name: functools.partial(scenarios.build, name) for name in RULES})


@pytest.mark.ci("0.11", "0.13", "0.16", "0.21")
@_RANKS
def test_windows_sinks_and_latents_equal_single_sequences(ranks):
    check(patched(each_rule, ranks, ranks=ranks), patched(each_rule_singly).get)


def decoded(name):
    from megatron.core.inference_params import InferenceParams

    model, batch = scenarios.build(name).eval(), models.batch(2, 12)
    cache, logits = InferenceParams(2, 12), []
    cache.materialize_only_last_token_logits = False
    if hasattr(cache, "config"):
        cache.config.materialize_only_last_token_logits = False
    with torch.no_grad():
        for part in (slice(0, 5), slice(5, 8), *(slice(at, at + 1) for at in range(8, 12))):
            inputs = batch["input_ids"][:, part], batch["position_ids"][:, part], None
            logits.append(model(*inputs, inference_params=cache, runtime_gather_output=True))
            cache.sequence_len_offset = part.stop
        return torch.cat(logits, 1), model(**batch)


@pytest.mark.parametrize("name", [name for name in ("dense", "window", "sinks") if name in scenarios.MODELS])
def test_decoding_with_a_cache_equals_one_pass(name):
    torch.testing.assert_close(*patched(decoded, name), atol=1e-5, rtol=1e-5)


def core_attention(mask_type, **fields):
    from megatron.core.extensions.transformer_engine import TEDotProductAttention
    from megatron.core.transformer.enums import AttnMaskType

    models.initialize()
    layer = TEDotProductAttention(models.config(**fields), 1, AttnMaskType[mask_type], "self")
    return functools.partial(layer, attn_mask_type=AttnMaskType[mask_type])


def by_definition(query, key, value, added, cap=None):
    scores = torch.einsum("qbhc,kbhc->bhqk", query, key) / query.shape[-1] ** 0.5
    scores = scores if cap is None else cap * (scores / cap).tanh()
    return torch.einsum("bhqk,kbhc->qbhc", (scores + added).softmax(-1), value).flatten(2)


def masks_and_biases():
    inputs, bias = torch.randn(3, 6, 2, 4, 4).unbind(), torch.randn(1, 4, 6, 6)
    padding = (torch.arange(6) >= torch.tensor([[6], [4]]))[:, None, None]
    ahead = torch.arange(6) - torch.arange(6)[:, None]

    def hiding(hidden):
        return torch.where(hidden, -torch.inf, 0.0)

    check = functools.partial(torch.testing.assert_close, atol=1e-5, rtol=1e-5)
    check(core_attention("causal")(*inputs, padding), by_definition(*inputs, hiding(ahead > 0)))
    check(core_attention("no_mask")(*inputs, None, attention_bias=bias), by_definition(*inputs, bias))
    check(core_attention("arbitrary")(*inputs, ahead[None, None] == 1), by_definition(*inputs, hiding(ahead == 1)))
    check(
        core_attention("padding")(*inputs, padding),
        by_definition(*inputs, hiding(padding)) * ~padding[:, 0].permute(2, 0, 1),
    )
    for mask_type, window in (("causal", (2, 0)), ("no_mask", (2, 1))):
        expected = by_definition(*inputs, hiding((ahead < -2) | (ahead > window[1])))
        check(core_attention(mask_type, window_size=window)(*inputs, None), expected)
    if matches(">=0.20"):
        capped = core_attention("causal", attn_logit_softcapping=0.5)
        check(capped(*inputs, None), by_definition(*inputs, hiding(ahead > 0), 0.5))


def test_masks_biases_and_windows_follow_their_definitions():
    patched(masks_and_biases)


def interpreted(rule):
    interpret_kernels()
    from mcompat.patches.attention.impl.segment_kernels import TILES

    TILES.update(dict.fromkeys(TILES, (32, 16, 4, 1)))
    return kernels.errors(rule, (1, 70, 0, 17), 16, torch.float32, torch.device("cpu"))


@pytest.mark.core(">=0.17")  # the rows that have Triton
@pytest.mark.slow
@pytest.mark.parametrize("rule", kernels.RULES)
def test_the_triton_attention_follows_each_rule(rule):
    assert max(patched(interpreted, rule)) < 2e-5


def rotated_tokens():
    """Megatron's function as a framework calls it, which takes no part of `packed-attention`."""
    from megatron.core.models.common.embeddings.rope_utils import apply_rotary_pos_emb

    models.initialize()
    generator, bounds = torch.Generator().manual_seed(0), torch.tensor([0, 3, 8])
    tokens, table = torch.randn(8, 2, 6, generator=generator), torch.randn(5, 1, 1, 6, generator=generator)
    configs = [models.config(rotary_interleaved=True, apply_rope_fusion=fusion) for fusion in (True, False)]
    return [apply_rotary_pos_emb(tokens, table, config, bounds) for config in configs]


@pytest.mark.core(">=0.12")
def test_the_fused_rope_interleaves_packed_tokens():
    torch.testing.assert_close(*patched(rotated_tokens))


def share_of_a_packed_batch(*bounds):
    from megatron.core import parallel_state, utils

    models.initialize(context_parallel_size=2)
    batch, bounds = {"tokens": torch.arange(bounds[-1])[None]}, torch.tensor(bounds, dtype=torch.int32)
    if matches("<0.18"):
        return utils.get_thd_batch_on_this_cp_rank(batch, bounds, bounds, bounds.diff().max()[None])[0][
            "tokens"
        ].tolist()
    batch.update(cu_seqlens=bounds[None], cu_seqlens_padded=None)
    return utils.get_batch_on_this_cp_rank(batch, False, parallel_state.get_context_parallel_group())["tokens"].tolist()


@pytest.mark.core(">=0.16")
def test_megatron_shares_out_each_sequence_of_a_packed_batch():
    assert patched(share_of_a_packed_batch, 0, 4, 4, 12, ranks=2) == [[[0, 3, 4, 5, 10, 11]], [[1, 2, 6, 7, 8, 9]]]
    with pytest.raises(UsageError, match="sequence 0 has 6 tokens"):
        patched(share_of_a_packed_batch, 0, 6, 12, ranks=2)
