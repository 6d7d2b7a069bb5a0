"""Private helpers of Megatron's asynchronous checkpoint writer, which verl imports while it loads."""

from __future__ import annotations

import contextlib
import gc
import importlib
from collections.abc import Iterator


@contextlib.contextmanager
def _disable_gc() -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        if gc.isenabled():
            restore.callback(gc.enable)
        gc.disable()
        yield


def _process_memory() -> int:
    """Resident bytes of this process."""
    return int(importlib.import_module("psutil").Process().memory_info().rss)
