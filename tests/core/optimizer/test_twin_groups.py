"""Groups that differ only in their rate keep it through a save and a load."""

import copy

import pytest

from tests.support import models, training
from tests.support.processes import patched, stock


def rates_after_loading(distributed):
    from megatron.core import optimizer as factory

    models.initialize()
    ddp, _ = training.wrap(models.gpt(), distributed)
    config = factory.OptimizerConfig(lr=0.1, use_distributed_optimizer=distributed)
    overrides = {factory.ParamKey(name="*output_layer.*"): {"max_lr": 0.3}}
    optimizer = factory.get_megatron_optimizer(config, [ddp], config_overrides=overrides)
    training.step(ddp, optimizer)
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    return [(group["max_lr"], group["is_decoupled_lr"]) for group in optimizer.param_groups]


@pytest.mark.parametrize("distributed", [False, True])
def test_each_group_gets_its_own_rate_back(distributed):
    assert patched(rates_after_loading, distributed) == [(0.1, False), (0.3, False)]


@pytest.mark.core(">=0.16,<0.19")
def test_stock_gives_every_group_the_last_ones():
    assert stock(rates_after_loading, True) == [(0.3, False), (0.3, False)]
