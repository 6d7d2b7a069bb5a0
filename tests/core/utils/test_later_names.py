"""The same assertions hold on the releases that have these names and on those that are given them."""

import pytest
import torch

from mcompat.errors import UnsupportedError
from mcompat.versions import matches
from tests.support import models, training
from tests.support.examples import example
from tests.support.processes import patched


@example("later-helpers")
def softmax(offset=None):
    from megatron.core.fusions.fused_softmax import FusedScaleMaskSoftmax
    from megatron.core.transformer.enums import AttnMaskType

    module = FusedScaleMaskSoftmax(False, False, AttnMaskType.padding, False, None, True, None, window_size=None)
    return module(torch.arange(8.0).view(1, 1, 2, 4), None, offset)


@example("later-helpers", core="<0.16")
def rates_after_a_sync():
    ddp, optimizer = training.wrap(models.gpt(), lr=0.25)
    ddp.finish_grad_sync(force_all_reduce=False)
    return optimizer.param_groups[0]["lr"]


def helpers():
    from megatron.core import parallel_state
    from megatron.core.dist_checkpointing.strategies.base import StrategyAction, get_default_strategy
    from megatron.core.optimizer import OptimizerConfig, check_config_overrides_consistency
    from megatron.core.optimizer_param_scheduler import get_canonical_lr_for_logging
    from megatron.core.pipeline_parallel.schedules import convert_schedule_table_to_order
    from megatron.core.tensor_parallel.random import convert_cuda_rng_state
    from megatron.core.transformer.moe import moe_utils

    models.initialize()
    torch.testing.assert_close(softmax(), torch.arange(8.0).view(1, 1, 2, 4).softmax(-1))
    ddp, optimizer = training.wrap(models.gpt(), lr=0.25)
    ddp.finish_grad_sync(force_all_reduce=False)
    assert get_canonical_lr_for_logging(optimizer.param_groups) == 0.25
    with pytest.raises(ValueError, match="optimizer"):
        check_config_overrides_consistency(OptimizerConfig(), {"key": {"optimizer": "sgd"}})
    generator = torch.Generator().manual_seed(3)
    assert torch.equal(convert_cuda_rng_state(generator), generator.get_state())
    assert convert_schedule_table_to_order(2, 2, [(0, 0), (1, 0), (0, 1), (1, 1)]) == [1, 1, 2, -2, 2, -2, -1, -1]
    for groups in (moe_utils.get_default_pg_collection(), moe_utils.get_default_model_comm_pgs()):
        assert groups.ep is parallel_state.get_expert_model_parallel_group()
    if matches("<0.13") or matches(">=0.15"):
        tokens, weight = torch.randn(3, 4), torch.randn(2, 4)
        logits = moe_utils.router_gating_linear(tokens, weight, None, torch.float64)
        torch.testing.assert_close(logits, tokens.double() @ weight.double().T)
    strategy = get_default_strategy(StrategyAction.LOAD_SHARDED, "torch_dist", 1)
    assert type(strategy).__name__ == "TorchDistLoadShardedStrategy"
    assert parallel_state.has_separate_all_gather_group() is False
    if matches("<0.15"):
        with pytest.raises(UnsupportedError, match=r"offset.*0\.15"):
            softmax(torch.zeros(1))


def test_helpers():
    patched(helpers)
