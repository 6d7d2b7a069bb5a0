"""The keywords of `apply_rotary_pos_emb`, against rotations written as complex products."""

import types

import pytest
import torch

import mcompat
from mcompat.errors import UnsupportedError
from tests.support import models
from tests.support.processes import patched, stock

ANGLES = torch.arange(8.0)[:, None, None, None] * torch.tensor([1.0, 0.1])
TABLE = torch.cat([ANGLES, ANGLES], -1)
QUERIES = torch.arange(16.0).view(4, 1, 1, 4)
HALVES, PAIRS = QUERIES.chunk(2, -1), (QUERIES[..., 0::2], QUERIES[..., 1::2])


def rotated(parts, positions):
    product = torch.complex(*parts) * torch.exp(1j * ANGLES[positions])
    return torch.cat([product.real, product.imag], -1)


def with_a_group():
    from megatron.core import parallel_state
    from megatron.core.models.common.embeddings.rope_utils import _apply_rotary_pos_emb_thd, apply_rotary_pos_emb

    models.initialize(context_parallel_size=torch.distributed.get_world_size())
    group, bounds = parallel_state.get_context_parallel_group(), torch.tensor([0, 8])
    results = [
        apply_rotary_pos_emb(QUERIES[:, 0], TABLE, models.config(), bounds, cp_group=group),
        _apply_rotary_pos_emb_thd(QUERIES[:, 0], bounds, TABLE, cp_group=group),
    ]
    alone = parallel_state.get_tensor_model_parallel_group()
    with pytest.raises(UnsupportedError, match=r"cp_group.*0\.13"):
        apply_rotary_pos_emb(QUERIES[:, 0], TABLE, models.config(), bounds, cp_group=alone)
    return results


@pytest.mark.core("<0.13")
def test_cp_group():
    with pytest.raises(TypeError, match="cp_group"):
        stock(with_a_group)
    for positions, results in zip(([0, 1, 6, 7], [2, 3, 4, 5]), patched(with_a_group, ranks=2), strict=True):
        for result in results:
            torch.testing.assert_close(result, rotated(HALVES, positions)[:, 0])


def latent_rotations(*opt_in):
    from megatron.core.models.common.embeddings import rope_utils

    mcompat.apply(only=opt_in)
    models.initialize()
    config = types.SimpleNamespace(multi_latent_attention=True, apply_rope_fusion=False, rotary_interleaved=False)
    arguments = (QUERIES, TABLE[:4], config)
    return (
        rope_utils.apply_rotary_pos_emb(*arguments),
        rope_utils.apply_rotary_pos_emb(*arguments, mla_rotary_interleaved=False),
    )


@pytest.mark.core(">=0.19")
def test_an_omitted_channel_order_follows_the_config_only_when_asked():
    halves, pairs = rotated(HALVES, range(4)), rotated(PAIRS, range(4))
    torch.testing.assert_close(patched(latent_rotations), (halves, halves))
    torch.testing.assert_close(patched(latent_rotations, "apply-rotary-mla-default"), (pairs, halves))
