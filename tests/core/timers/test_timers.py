import functools
import types
from unittest import mock

import pytest
import torch

import mcompat
from tests.support import models, training
from tests.support.processes import patched, stock


def make_timers(kind):
    from megatron.timers import DummyTimer, Timers

    return {"none": None, "fake": lambda *args, **kwargs: DummyTimer(), "real": Timers(2, "max")}[kind]


def losses(make=None, distributed_optimizer=False):
    models.initialize()
    ddp, optimizer = training.wrap(models.gpt(), distributed_optimizer)
    timers = make and make()
    if make:
        optimizer.step = functools.partial(optimizer.step, types.SimpleNamespace(), timers)
    result = [training.step(ddp, optimizer, seed) for seed in range(2)]
    assert optimizer.config.timers is None
    if hasattr(timers, "log"):
        assert timers("optimizer-inner-step").elapsed() > 0
    return result


@pytest.mark.parametrize(("kind", "distributed"), [("none", False), ("fake", False), ("real", False), ("real", True)])
def test_the_old_call_takes_the_same_step(kind, distributed):
    old_call = patched(losses, functools.partial(make_timers, kind), distributed)
    assert old_call == pytest.approx(stock(losses), abs=1e-6)


def test_stock_has_neither_the_module_nor_the_arguments():
    with pytest.raises(ModuleNotFoundError, match=r"megatron\.timers"):
        stock(make_timers, "real")
    with pytest.raises(TypeError, match="positional argument"):
        stock(losses, object)


def waits(opt_in):
    if opt_in:
        mcompat.apply(only=["timers-no-sync"])
    timers = make_timers("real")
    with (
        mock.patch.object(torch.cuda, "synchronize") as sync,
        mock.patch.object(torch.distributed, "barrier") as barrier,
    ):
        timers("step").start(barrier=True)
        timers("step").stop(barrier=True)
        assert timers("step").elapsed() > 0
    return sync.call_count, barrier.call_count


def test_timers_stop_waiting_only_when_asked():
    assert patched(waits, False) == (2, 2)
    assert patched(waits, True) == (0, 0)
