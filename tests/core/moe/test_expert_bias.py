"""Which tokens count towards the expert bias."""

import warnings

import pytest
import torch

from tests.support import models
from tests.support.processes import patched, stock


def tokens_counted(tokens):
    """Every token prefers the first two of four experts, and only the first token is padding."""
    models.initialize()
    fields = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid", "moe_router_topk": 2}
    config = models.config(num_layers=1, num_moe_experts=4, moe_token_dispatcher_type="alltoall", **fields)
    router = models.gpt(config).decoder.layers[0].mlp.router
    router.routing(torch.tensor([4.0, 3, 2, 1]).repeat(tokens, 1, 1), padding_mask=torch.arange(tokens)[:, None] == 0)
    return router.local_tokens_per_expert.tolist()


@pytest.mark.core(">=0.16")
@pytest.mark.parametrize("tokens", [4, 6])
def test_padding_does_not_count_towards_the_expert_bias(tokens):
    assert patched(tokens_counted, tokens) == [tokens - 1, tokens - 1, 0, 0]


def warnings_after_two_calls(tokens):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tokens_counted(tokens), tokens_counted(tokens)
    return sum("'expert-bias-padding-mask' corrects this run" in str(each.message) for each in caught)


@pytest.mark.core(">=0.16,<0.20")
def test_it_warns_once_and_only_where_stock_would_run_and_be_wrong():
    assert [patched(warnings_after_two_calls, tokens) for tokens in (4, 6)] == [1, 0]


@pytest.mark.core(">=0.16,<0.20")
def test_stock_masks_the_wrong_axis():
    assert stock(tokens_counted, 4) == [0, 4, 0, 0]
    with pytest.raises(RuntimeError, match="size of tensor"):
        stock(tokens_counted, 6)
