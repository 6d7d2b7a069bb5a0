"""From 0.20, `ckpt_assume_constant_structure` makes every load import nvidia-resiliency-ext, for a cache of the index.

slime always sets the option. Without that package the index is read each time, as it is without the option. It can go
when Megatron falls back by itself.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, all_of, mentions, package_absent, wrap


def never_cache(original: Function) -> Function:
    def _get_filesystem_reader(checkpoint_dir: Any, cache_metadata: bool = False) -> Any:
        return original(checkpoint_dir, False)

    return _get_filesystem_reader


PATCH = Patch(
    id="checkpoint-uncached-index",
    symptom="ModuleNotFoundError: No module named 'nvidia_resiliency_ext'",
    when={"megatron-core": ">=0.20"},
    actions=[
        wrap(
            "megatron.core.dist_checkpointing.strategies.torch:_get_filesystem_reader",
            never_cache,
            needed=all_of(package_absent("nvidia-resiliency-ext"), mentions("CachedMetadataFileSystemReader")),
        )
    ],
)
