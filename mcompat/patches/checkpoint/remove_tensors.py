"""Before 0.19, `remove_sharded_tensors` finds the index by an attribute that torch's writer no longer has.

The patch supplies it for that call, as it does the planner's data that 0.11 expects, and lets the folder be a string,
as the signature says. 0.17 and 0.18 also look for the method in the wrong class. It can go with 0.18.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from mcompat.engine import Function, Patch, mentions, wrap
from mcompat.patches._shadow import attribute

_MODULE = "megatron.core.dist_checkpointing.strategies.torch"
_CALLER, _WRONG_CLASS = "megatron.core.dist_checkpointing.serialization", "TorchDistSaveShardedStrategy"


def supply_index_path(original: Function) -> Function:
    def remove_sharded_tensors(self: Any, checkpoint_dir: Any, key_prefix: str) -> Any:
        module, folder = sys.modules[_MODULE], Path(checkpoint_dir)
        writer = type("FileSystemWriter", (module.FileSystemWriter,), {"metadata_path": folder / ".metadata"})

        class Reader(module.FileSystemReader):  # type: ignore[misc, name-defined]
            def read_metadata(self) -> Any:
                index = super().read_metadata()
                index.planner_data = index.planner_data or {}
                return index

        with attribute(module, "FileSystemWriter", writer), attribute(module, "FileSystemReader", Reader):
            return original(self, folder, key_prefix)

    return remove_sharded_tensors


def ask_the_load_strategy(original: Function) -> Function:
    def remove_sharded_tensors(*args: Any, **kwargs: Any) -> Any:
        with attribute(sys.modules[_CALLER], _WRONG_CLASS, sys.modules[_MODULE].TorchDistLoadShardedStrategy()):
            return original(*args, **kwargs)

    return remove_sharded_tensors


PATCH = Patch(
    id="checkpoint-remove-tensors",
    symptom="AttributeError: 'FileSystemWriter' object has no attribute 'metadata_path'",
    when={"megatron-core": ">=0.11,<0.19"},
    actions=[
        wrap(
            f"{_MODULE}:TorchDistLoadShardedStrategy.remove_sharded_tensors",
            supply_index_path,
            needed=mentions("metadata_path"),
        ),
        wrap(f"{_CALLER}:remove_sharded_tensors", ask_the_load_strategy, needed=mentions(_WRONG_CLASS)),
    ],
)
