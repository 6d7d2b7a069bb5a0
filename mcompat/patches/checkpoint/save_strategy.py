"""The function that gives the default strategy for saving."""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, lacks_parameter, refuse, wrap
from mcompat.patches._declare import on

_SAVE_STRATEGY = "megatron.core.dist_checkpointing.serialization:get_default_save_sharded_strategy"


def drop_version(original: Function) -> Function:
    def get_default_save_sharded_strategy(backend: str = "torch_dist", version: int = 1) -> Any:
        if version != 1:
            refuse(f"get_default_save_sharded_strategy(version={version!r})", why="every release writes version 1")
        return original(backend)

    return get_default_save_sharded_strategy


PATCHES = [
    Patch(
        id="save-strategy-version",
        symptom="TypeError: get_default_save_sharded_strategy() got an unexpected keyword argument 'version'",
        doc="""0.19 removed `version` from `get_default_save_sharded_strategy`. 1, the only version, is accepted and
        any other is refused. It can go when no supported framework passes it.""",
        when=on(">=0.19"),
        actions=[wrap(_SAVE_STRATEGY, drop_version, needed=lacks_parameter("version"))],
        refuses=[f"{_SAVE_STRATEGY}(version)"],
    ),
]
