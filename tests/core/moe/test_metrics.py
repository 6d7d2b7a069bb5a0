"""The arguments of `track_moe_metrics`."""

import pytest
import torch

from mcompat.errors import UnsupportedError
from mcompat.versions import matches
from tests.support import models
from tests.support.examples import example
from tests.support.processes import patched, stock


@example("moe-metrics-arguments", mtp_num_layers=None, num_moe_layers=None)
def moe_metrics(**arguments):
    from megatron.core.transformer.moe import moe_utils

    models.initialize()
    moe_utils.clear_aux_losses_tracker()
    for layer, loss in ((1, 1.0), (2, 3.0)):
        moe_utils.save_to_aux_losses_tracker("z_loss", torch.tensor(loss), layer, 2)
    totals = {}

    class Writer:
        def add_scalar(self, name, value, iteration):
            totals.setdefault(name, float(value))

    moe_utils.track_moe_metrics(1.0, 0, Writer(), **arguments, **({"num_layers": 2} if matches(">=0.12") else {}))
    return totals["z_loss"]


@pytest.mark.core("<0.20")
def test_moe_metrics():
    with pytest.raises(TypeError, match="unexpected keyword"):
        stock(moe_metrics, mtp_num_layers=None, num_moe_layers=None)
    assert patched(moe_metrics, mtp_num_layers=None, num_moe_layers=None) == 2.0
    with pytest.raises(UnsupportedError, match="num_moe_layers=1"):
        patched(moe_metrics, num_moe_layers=1)
