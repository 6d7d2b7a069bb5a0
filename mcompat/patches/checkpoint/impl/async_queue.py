"""The queue for the requests that `save(async_sharded_save=True)` returns. Loaded on first use, after Megatron."""

from __future__ import annotations

import importlib
import inspect
from typing import Any, NoReturn

from megatron.core.dist_checkpointing.strategies import torch as strategy

from mcompat.engine import refuse


def _refuse_async(*args: Any, **kwargs: Any) -> NoReturn:
    refuse("Asynchronous saving without a recent nvidia-resiliency-ext", until="0.19")


class _IdleQueue:
    """Trainers poll the queue after every step, also when all their saves are synchronous."""

    schedule_async_request = staticmethod(_refuse_async)

    def __init__(self, persistent: bool = False) -> None:
        self.persistent = persistent

    def maybe_finalize_async_calls(self, blocking: bool = False, no_dist: bool = False) -> list[int]:
        return []

    def get_num_unfinalized_calls(self) -> int:
        return 0

    def close(self, abort: bool = False) -> None:
        return None


class _NoRequest:
    __new__ = staticmethod(_refuse_async)


def _classes() -> tuple[Any, Any]:
    # Up to 0.19, which also have a writer of their own. Later the name is a stand-in class.
    if inspect.isfunction(getattr(strategy, "get_async_strategy", None)):
        _, names = strategy.get_async_strategy("nvrx" if strategy.HAVE_NVRX else "mcore")
        return names["AsyncCallsQueue"], names["AsyncRequest"]
    if not strategy.HAVE_NVRX:
        return _IdleQueue, _NoRequest
    core = importlib.import_module("nvidia_resiliency_ext.checkpointing.async_ckpt.core")
    return core.AsyncCallsQueue, core.AsyncRequest


AsyncCallsQueue, AsyncRequest = _classes()
async_calls = AsyncCallsQueue(persistent=False)
