"""The precision-aware optimizer's options reach its Adam. tests/gpu trains with TransformerEngine's own."""

import pytest
import torch

from tests.support import models, training
from tests.support.examples import example
from tests.support.processes import patched, stock


class KeepsOptions(torch.optim.AdamW):
    def __init__(self, params, lr, weight_decay, betas, eps, **options):
        super().__init__(params, lr, betas, eps, weight_decay)
        vars(self).update({"store_param_remainders": True, "use_decoupled_grad": False, **options})


@example("precision-aware-steps")
@example("store-param-remainders")
def one_step():
    return training.step(*training.wrap(models.gpt()))


def option_of_adam(name, assigned=(), **fields):
    """`assigned` after construction, where the config would look for TransformerEngine."""
    from megatron.core import optimizer

    models.initialize()
    ddp, _ = training.wrap(models.gpt())
    config = optimizer.OptimizerConfig(lr=1e-2, **fields)
    vars(config).update(dict.fromkeys(assigned, True))
    optimizer.Adam, optimizer.is_te_min_version = KeepsOptions, lambda version: True
    made = optimizer.get_megatron_optimizer(config, [ddp])
    return getattr(getattr(made, "chained_optimizers", [made])[0].optimizer, name)


@pytest.mark.core(">=0.13,<0.15")
def test_adam_looks_for_gradients_where_megatron_puts_them():
    asked = ("use_precision_aware_optimizer", "use_precision_aware_optimizer_no_fp8_or_ds_fp8")
    assert patched(option_of_adam, "use_decoupled_grad", asked)


@pytest.mark.core(">=0.13,<0.14")
def test_unpatched_it_looks_elsewhere():
    asked = ("use_precision_aware_optimizer", "use_precision_aware_optimizer_no_fp8_or_ds_fp8")
    assert not stock(option_of_adam, "use_decoupled_grad", asked)


@pytest.mark.core("<0.14")
@pytest.mark.parametrize("wanted", [True, False])
def test_remainders_are_stored_only_if_asked(wanted):
    name = "store_param_remainders"
    assert patched(option_of_adam, name, ["use_precision_aware_optimizer"], **{name: wanted}) is wanted
