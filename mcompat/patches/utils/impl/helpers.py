"""Small functions of `megatron.core.utils` and its neighbours."""

from __future__ import annotations

import importlib
from typing import Any


def _wrapper_classes() -> tuple[type, ...]:
    from megatron.core import distributed
    from megatron.core.transformer.module import Float16Module

    # The common base of DDP and of each FSDP wrapper that the release has.
    return distributed.data_parallel_base._BaseDataParallel, Float16Module


def unwrap_model(model: Any, module_instances: Any = None) -> Any:
    """The module inside the data-parallel and half-precision wrappers; for a list, a list of them."""
    wrappers: Any = _wrapper_classes() if module_instances is None else module_instances

    def inside(module: Any) -> Any:
        return inside(module.module) if isinstance(module, wrappers) else module

    return list(map(inside, model)) if isinstance(model, list) else inside(model)


def set_experimental_flag(flag: bool) -> None:
    vars(importlib.import_module("megatron.core.config"))["ENABLE_EXPERIMENTAL"] = flag


def is_experimental_enabled() -> bool:
    return bool(importlib.import_module("megatron.core.config").ENABLE_EXPERIMENTAL)


ENABLE_EXPERIMENTAL = False


def open_file(*args: Any, **kwargs: Any) -> Any:
    """`open`, or the multi-storage client's if the release has one and it is turned on."""
    client = getattr(importlib.import_module("megatron.core.msc_utils"), "MultiStorageClientFeature", None)
    opener = client.import_package().open if client is not None and client.is_enabled() else open
    return opener(*args, **kwargs)
