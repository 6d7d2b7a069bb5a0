"""The registry of strategies that 0.19 removed. Only the torch_dist format's sharded strategies are left."""

from __future__ import annotations

import enum
from typing import Any

from mcompat.engine import refuse

StrategyAction = enum.Enum(  # type: ignore[misc]
    "StrategyAction", {name.upper(): name for name in ("load_common", "load_sharded", "save_common", "save_sharded")}
)


def get_default_strategy(action: Any, backend: str, version: int) -> Any:
    from megatron.core.dist_checkpointing.strategies.torch import (
        TorchDistLoadShardedStrategy,
        TorchDistSaveShardedStrategy,
    )

    classes = {"save_sharded": TorchDistSaveShardedStrategy, "load_sharded": TorchDistLoadShardedStrategy}
    if action.value not in classes or (backend, version) != ("torch_dist", 1):
        refuse(f"The default {action.value} strategy of {backend!r}, version {version}", until="0.18")
    return classes[action.value]()
