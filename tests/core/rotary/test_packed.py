"""Rope on packed batches for a core attention that is not ours, such as TransformerEngine's. Against one by one."""

import pytest
import torch

from mcompat.errors import UsageError
from mcompat.versions import matches
from tests.core.attention import batches
from tests.core.attention.test_own_rope import wrapped_rope
from tests.support import models
from tests.support.examples import example
from tests.support.processes import patched, stock

LENGTHS = (7, 1, 13, 5)
KINDS = {"rope": "", "mrope": ">=0.12", "yarn": ">=0.15", "latent": ""}


class ShowsRotation(torch.nn.Module):
    """Mixes no tokens, so that an output shows how its own query and key were rotated, on any number of ranks."""

    def __init__(self, *args, **kwargs):
        super().__init__()

    def forward(self, query, key, value, *args, packed_seq_params=None, **kwargs):
        assert query.dim() == key.dim() == value.dim() == (3 if packed_seq_params else 4), "as TransformerEngine asks"
        width = value.shape[-1]
        shared = (key[..., -width:] * value).repeat_interleave(query.shape[-2] // key.shape[-2], -2)
        return (query[..., -width:] + shared).flatten(-2)


def foreign_spec(**options):
    spec = batches.local_spec(**options)
    spec.submodules.self_attention.submodules.core_attention = ShowsRotation
    return spec


def build(kind, ranks=1):
    # From 0.17 a narrower value is padded for packed batches only, which would move what this attention shows.
    widths = {"v_head_dim": 12} if kind == "latent" else {}
    return batches.build(kind, foreign_spec, context_parallel_size=ranks, **widths)


def one_by_one(kind):
    models.initialize()
    return batches.one_by_one(build(kind), LENGTHS)


@example("packed-multimodal-rope", "mrope")
@example("packed-rotary-tables", "mrope")
@example("packed-latent-attention", "latent")
@example("packed-padding", "rope")
def packed(kind, ranks=1, **options):
    model = build(kind, ranks)
    return list(batches.packed(model, LENGTHS, 4, **options))


def each_way_of_packing(ranks):
    models.initialize(context_parallel_size=ranks)
    kinds = [kind for kind, releases in KINDS.items() if matches(releases)]
    return {(kind, counted): packed(kind, ranks, count_padding=counted) for kind in kinds for counted in (False, True)}


def expectations():
    return {kind: one_by_one(kind) for kind, releases in KINDS.items() if matches(releases)}


def test_each_kind_of_rope_equals_one_by_one_on_one_rank_and_two():
    expected = patched(expectations)
    for ranks in (1, 2):
        results = patched(each_way_of_packing, ranks, ranks=ranks)
        for case in results[0]:
            batches.assert_same([result[case] for result in results], expected[case[0]])


def behind_a_wrapper(kind, ranks, **options):
    models.initialize(context_parallel_size=ranks)
    with wrapped_rope():
        return packed(kind, ranks, **options)


def refused_behind_a_wrapper(**options):
    with pytest.raises(UsageError, match=r"one context-parallel rank's 18 rows .* needs all 36"):
        behind_a_wrapper("mrope", 2, **options)


@pytest.mark.parametrize("count_padding", [False, True])
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("kind", [pytest.param(kind, marks=pytest.mark.core(KINDS[kind] or ">0")) for kind in KINDS])
def test_a_wrapper_that_passes_the_rope_on_is_exact_or_refused(kind, ranks, count_padding):
    if (kind, ranks) == ("mrope", 2) and matches("<0.21"):
        patched(refused_behind_a_wrapper, count_padding=count_padding, ranks=2)
    else:
        results = patched(behind_a_wrapper, kind, ranks, count_padding=count_padding, ranks=ranks)
        batches.assert_same(results, patched(one_by_one, kind))


def whole_table_error(sizes, **overstated):
    """Of this rank's tokens behind a wrapper, against the whole batch rotated as one row."""
    from megatron.core.models.common.embeddings.rope_utils import apply_rotary_pos_emb

    def own(tensor):
        return torch.cat([batches.share(part, 0) for part in tensor.split(sizes)])

    models.initialize(context_parallel_size=2)
    config, generator = models.config(mrope_section=[1, 1, 1]), torch.Generator().manual_seed(0)
    query, angles = (torch.randn(sum(sizes), 1, heads, 6, generator=generator) for heads in (4, 1))
    with wrapped_rope():
        rotated = apply_rotary_pos_emb(
            own(query)[:, 0], angles, config, batches.params(sizes).cu_seqlens_q, **overstated
        )
    return (rotated - own(apply_rotary_pos_emb(query, angles, config))[:, 0]).abs().max()


@pytest.mark.core(">=0.12")
def test_a_whole_multimodal_table_behind_a_wrapper_on_two_ranks():
    sizes, overstated = [8, 0, 4, 12], {"max_seqlen": 24} if matches(">=0.20") else {}
    assert max(patched(whole_table_error, sizes, **overstated, ranks=2)) < 1e-6
    if matches("<0.15") or overstated:
        assert min(stock(whole_table_error, sizes, **overstated, ranks=2)) > 0.1


def fused_behind_a_wrapper():
    models.initialize(context_parallel_size=2)
    model = batches.build("mrope", foreign_spec, context_parallel_size=2, apply_rope_fusion=True)
    with wrapped_rope():
        return batches.packed(model, LENGTHS, 4)


@pytest.mark.core(">=0.12")
def test_fusion_passes_the_wrapper_by_and_gets_the_whole_table():
    batches.assert_same(patched(fused_behind_a_wrapper, ranks=2), patched(one_by_one, "mrope"))


def multimodal_error():
    logits = one_by_one("mrope")[0]
    return (packed("mrope")[0] - logits).norm() / logits.norm()


@pytest.mark.core(">=0.12,<0.15")
def test_unpatched_multimodal_rope_is_wrong_without_an_error():
    assert stock(multimodal_error) > 0.01


def with_one_ranks_positions():
    models.initialize(context_parallel_size=2)
    model, tokens = build("mrope", 2), torch.arange(8)[None]
    with pytest.raises(UsageError, match="position_ids for all 16 tokens"):
        model(tokens, tokens.expand(3, 1, 8), None, packed_seq_params=batches.params([8, 8]))


@pytest.mark.core(">=0.12")
def test_multimodal_positions_of_one_rank_alone_are_an_error():
    patched(with_one_ranks_positions, ranks=2)


@example("fused-rope-options")
def rotated_with_a_scale(fusion=True):
    from megatron.core.models.common.embeddings.rope_utils import apply_rotary_pos_emb

    config, generator = models.config(), torch.Generator().manual_seed(0)
    config.apply_rope_fusion = fusion
    query, angles = torch.randn(8, 2, 4, 6, generator=generator), torch.randn(8, 1, 1, 6, generator=generator)
    if fusion:
        return apply_rotary_pos_emb(query[:, 0], angles, config, torch.tensor([0, 8]), mscale=1.5)
    return 1.5 * apply_rotary_pos_emb(query, angles, config)[:, 0]


def scaled(fusion):
    models.initialize()
    return rotated_with_a_scale(fusion)


@pytest.mark.core("<0.20")
def test_rope_fusion_keeps_yarns_scale():
    torch.testing.assert_close(patched(scaled, True), stock(scaled, False))
