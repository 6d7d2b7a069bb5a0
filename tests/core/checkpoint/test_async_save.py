import pytest

from mcompat.errors import UnsupportedError
from mcompat.versions import matches
from tests.support.async_saving import WEIGHT, save_and_load
from tests.support.processes import patched, stock


def poll():
    from megatron.core.dist_checkpointing.strategies.async_utils import AsyncCallsQueue
    from megatron.core.dist_checkpointing.strategies.base import async_calls

    assert type(AsyncCallsQueue(persistent=False)) is type(async_calls)
    if matches(">=0.20"):
        with pytest.raises(UnsupportedError, match="nvidia-resiliency-ext"):
            async_calls.schedule_async_request(None)
    return async_calls.maybe_finalize_async_calls(blocking=True), async_calls.get_num_unfinalized_calls()


def test_an_empty_queue_can_be_polled():
    assert patched(poll) == ([], 0)


def test_a_strategy_that_the_release_lacks(tmp_path):
    lacking = "mcore" if matches(">=0.20") else "nvrx"
    if not matches(">=0.17,<0.20"):
        with pytest.raises(UnsupportedError, match=f"async_strategy='{lacking}'"):
            patched(save_and_load, tmp_path, async_sharded_save=True, async_strategy=lacking)
        assert not list(tmp_path.iterdir())
    else:
        with pytest.raises(ModuleNotFoundError, match="nvidia-resiliency-ext"):
            stock(save_and_load, tmp_path, async_sharded_save=True)


@pytest.mark.slow
def test_a_synchronous_save_ignores_the_strategy(tmp_path):
    assert patched(save_and_load, tmp_path, async_strategy="mcore" if matches(">=0.20") else "nvrx") == WEIGHT


@pytest.mark.core(">=0.17,<0.20")
def test_an_asynchronous_save_without_resiliency_ext(tmp_path):
    assert patched(save_and_load, tmp_path, async_sharded_save=True) == WEIGHT


def choose_strategy():
    from megatron.core.dist_checkpointing.strategies.torch import get_async_strategy

    with pytest.raises(UnsupportedError, match=r"get_async_strategy .* 0\.17 to 0\.19"):
        get_async_strategy("nvrx")


@pytest.mark.core(">=0.20")
def test_the_choice_of_a_writer_imports_and_refuses():
    patched(choose_strategy)
