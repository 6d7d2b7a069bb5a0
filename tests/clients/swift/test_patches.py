"""mcore-bridge replaces the multimodal rotary table, and wraps the packed rotation and the router's expert bias."""

import pytest
import torch

import mcompat
from tests.clients import installed, orders
from tests.support import models
from tests.support.processes import patched

pytestmark = [pytest.mark.core(">=0.16"), orders.each_order]

SHARED = ("MultimodalRotaryEmbedding", "rope_utils", "TopKRouter", "MultiTokenPredictionBlock")
POSITIONS = torch.arange(24).view(3, 1, 8)


def their_patches():
    installed.use("mcore-bridge", *installed.releases("mcore-bridge"))
    import mcore_bridge  # noqa: F401


def rotary_tables(first):
    from megatron.core.models.common.embeddings.rotary_pos_embedding import MultimodalRotaryEmbedding

    models.initialize(context_parallel_size=2)
    replaced = orders.patch_in_order(first, their_patches, SHARED)
    rotary = MultimodalRotaryEmbedding(kv_channels=6, rotary_percent=1.0, rotary_base=100)
    tables = [rotary(POSITIONS, mrope_section=[1, 1, 1], mrope_interleaved=False)]
    mcompat.apply()
    assert not orders.in_state("replaced")
    tables.append(rotary(POSITIONS, mrope_section=[1, 1, 1], mrope_interleaved=False))
    tables.append(rotary(POSITIONS, [1, 1, 1], packed_seq=True))
    return replaced, tables


def test_positions_that_ms_swift_has_split_for_context_parallelism_are_not_split_again(first):
    angles = POSITIONS[:, 0].T * 100 ** -(torch.arange(3) / 3)
    for replaced, tables in patched(rotary_tables, first, ranks=2):
        assert replaced == ({"rotary-keywords"} if first == "ours" else set())
        torch.testing.assert_close(tables, [angles.repeat(1, 2)[:, None, None]] * 3)


def tokens_per_expert(first):
    from megatron.core.transformer.moe.moe_utils import get_default_pg_collection
    from megatron.core.transformer.moe.router import TopKRouter

    models.initialize()
    orders.patch_in_order(first, their_patches, SHARED)
    config = models.config(num_moe_experts=3, moe_router_enable_expert_bias=True, moe_router_score_function="sigmoid")
    router = TopKRouter(config, pg_collection=get_default_pg_collection())
    routes = torch.tensor([[1, 1, 0], [0, 1, 1], [1, 0, 1]], dtype=torch.bool)
    router._apply_expert_bias(routes, padding_mask=torch.tensor([False, False, True]))
    return router.local_tokens_per_expert.tolist()


def test_both_fix_the_expert_bias_and_padding_is_left_out_once(first):
    assert patched(tokens_per_expert, first) == [1, 2, 1]
