"""The asynchronous save queue moved out of Megatron in steps: `async_calls` went in 0.17, its modules in 0.20.

`strategies.base.async_calls` is one shared queue again, of the kind that fits the requests which `save` returns.
From 0.19 that module also has `get_default_strategy` again, for the torch_dist format's sharded strategies.
From 0.20, `AsyncCallsQueue` and `AsyncRequest` in `strategies.async_utils` are those of nvidia-resiliency-ext; without
that package the queue can be polled and closed, and scheduling is refused. `_disable_gc` and `_process_memory`, which
verl imports as it loads, exist on every release. `AsyncCallsQueue(persistent=)` is accepted on 0.11, where each save
gets a process of its own and writes the same files.

`save(async_strategy=)`, from 0.17 to 0.19, is accepted on the other releases. For an asynchronous save it must name
the writer that the release has: "mcore" up to 0.16, and "nvrx" from 0.20. From 0.20 `get_async_strategy`, which
megatron-bridge 0.5 and 0.6 import at once and call only for asynchronous saves, imports and refuses.

It can go when frameworks take the queue from nvidia-resiliency-ext.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mcompat.engine import Function, Patch, alias, lacks_parameter, refuse, signature_of, wrap
from mcompat.patches._declare import Neutral, backport, backported_module, drop_neutral, on

_SUPPORT, _QUEUES = "checkpoint.async_support", "checkpoint.async_queue"
_REGISTRY = "checkpoint.default_strategies"
_STRATEGIES = "dist_checkpointing.strategies"
_BASE, _UTILS, _WRITER = (f"{_STRATEGIES}.{name}" for name in ("base", "async_utils", "filesystem_async"))
_SAVE = "megatron.core.dist_checkpointing.serialization:save"
_QUEUE = f"megatron.core.{_UTILS}:AsyncCallsQueue"


def only_strategy(available: str) -> Callable[[Function], Function]:
    def make(original: Function) -> Function:
        def save(*args: Any, **kwargs: Any) -> Any:
            wanted = kwargs.pop("async_strategy", None) or available
            if wanted != available and signature_of(original).bind(*args, **kwargs).arguments.get("async_sharded_save"):
                refuse(f"save(async_strategy={wanted!r})", since="0.17", until="0.19")
            return original(*args, **kwargs)

        return save

    return make


PATCH = Patch(
    id="async-save-names",
    symptom="ImportError: cannot import name 'async_calls' from 'megatron.core.dist_checkpointing.strategies.base'",
    when=on(">=0.11"),
    actions=[
        *backport(_UTILS, "_disable_gc", _SUPPORT, "<0.12"),
        drop_neutral(f"{_QUEUE}.__init__", {"persistent": Neutral((False, True), since="0.12")}, "<0.12"),
        alias(
            f"megatron.core.{_BASE}:async_calls",
            "mcompat.patches.checkpoint.impl.async_queue:async_calls",
            when=on(">=0.17,<0.19"),
        ),
        backported_module(_BASE, {_QUEUES: "async_calls", _REGISTRY: "StrategyAction get_default_strategy"}, ">=0.19"),
        backported_module(_UTILS, {_SUPPORT: "_disable_gc", _QUEUES: "AsyncCallsQueue AsyncRequest"}, ">=0.20"),
        backported_module(_WRITER, {_SUPPORT: "_process_memory"}, ">=0.20"),
        *backport(f"{_STRATEGIES}.torch", "get_async_strategy", "utils.stand_ins", ">=0.20"),
        wrap(_SAVE, only_strategy("mcore"), needed=lacks_parameter("async_strategy"), when=on("<0.17")),
        wrap(_SAVE, only_strategy("nvrx"), needed=lacks_parameter("async_strategy"), when=on(">=0.20")),
    ],
    covers=[f"{_QUEUE}(persistent)"],
    refuses=[
        f"{_SAVE}(async_strategy)",
        f"megatron.core.{_UTILS}:AsyncRequest",
        f"megatron.core.{_STRATEGIES}.torch:get_async_strategy",
    ],
)
