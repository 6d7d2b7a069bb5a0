"""The names under which 0.1.0 pickled its classes and functions. Only unpickling imports this module."""

import importlib
import sys
from types import ModuleType

__path__: list[str] = []  # so that its submodules can be imported

_HOMES = {
    "backports": (),
    "backports.async_support": ("patches.checkpoint.impl.async_support",),
    "backports.enums": ("patches.layers.impl.enums",),
    "backports.helpers": (
        "patches.utils.impl.helpers",
        "patches.layers.impl.helpers",
        "patches.groups.impl.helpers",
        "patches.pipeline.impl.stages",
        "patches.te.impl.fp8_utils",
    ),
    "backports.layers": (
        "patches.layers.impl.activations",
        "patches.attention.impl.windows",
        "patches.moe.impl.counts",
    ),
    "backports.no_mtp": ("patches.mtp.impl.absent",),
    "backports.nvtx": ("patches.utils.impl.nvtx",),
    "backports.rng_states": ("patches.recompute.impl.rng_states",),
    "backports.rolling": ("patches.mtp.impl.rolling",),
    "backports.stand_ins": ("patches.utils.impl.stand_ins", "patches.inference.impl.wrapper_config"),
    "bridges": (),
    "bridges.declarations": ("weights",),
    "bridges.local_layers": ("patches.bridges.impl.local_layers",),
    "checkpoint": (),
    "checkpoint.request": ("patches.checkpoint.impl.request",),
    "groups": (),
    "groups.bundle": ("patches.groups.impl.bundle",),
    "inference_contexts": ("patches.inference.impl.contexts",),
    "param_groups": ("patches.optimizer.impl.param_groups",),
    "param_overrides": ("patches.optimizer.impl.param_overrides",),
    "partial_spec": ("patches.layers.impl.partial_spec",),
    "ranks": ("ranks",),
    "value_head": ("value_head.head",),
    "value_head_files": ("value_head.files",),
}


def _forwarder(old: str, homes: tuple[str, ...]) -> ModuleType:
    def __getattr__(name: str) -> object:
        # Tools that walk sys.modules ask for dunder names, which must not import torch.
        for home in () if name.startswith("__") else homes:
            module = importlib.import_module(f"mcompat.{home}")
            if hasattr(module, name):
                return getattr(module, name)
        raise AttributeError(f"module {old!r} has no attribute {name!r}")

    forwarder = ModuleType(old)
    vars(forwarder).update(__getattr__=__getattr__, __path__=[])
    return forwarder


sys.modules.update({f"{__name__}.{old}": _forwarder(f"{__name__}.{old}", homes) for old, homes in _HOMES.items()})
