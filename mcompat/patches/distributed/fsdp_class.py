"""Megatron's FSDP wrapper moved twice, and from 0.20 it is a function, which `isinstance` rejects.

`FullyShardedDataParallel` is importable from `distributed` and `distributed.fsdp`, and is a class, on every release:

- 0.11 has no such wrapper. The class has no instances and refuses to make one.
- On 0.12 and 0.13 it is the class in `distributed.custom_fsdp`.
- From 0.20 calling it runs Megatron's factory, and either implementation counts as its instance. Subclassing it is
  refused. 0.21 gets the name in `distributed.fsdp` back.

`distributed.custom_fsdp` and `fsdp.mcore_fsdp_adapter` stay absent where they are: frameworks try those imports to
learn which implementation they have.

It can go when frameworks stop naming the wrapper in `isinstance`.
"""

from __future__ import annotations

import inspect
import sys
from typing import Any

from mcompat.engine import Patch, alias, provide_module, refuse, replace
from mcompat.patches._declare import on

_NAME = "FullyShardedDataParallel"
_DISTRIBUTED = "megatron.core.distributed"
_ADAPTER = f"{_DISTRIBUTED}.fsdp.mcore_fsdp_adapter"


def as_class(factory: Any) -> type:
    adapter = sys.modules[_ADAPTER]

    class Factory(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return factory(*args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            return issubclass(type(instance), cls)

        def __subclasscheck__(cls, other: type) -> bool:
            implementations = (adapter.FullyShardedDataParallelV1, adapter.FullyShardedDataParallelV2)
            return other is cls or issubclass(other, implementations)

    def no_subclass(cls: type) -> None:
        refuse(f"Subclassing {_NAME}", until="0.19", why=f"subclass {_NAME}V1 or {_NAME}V2")

    members = {"__module__": _ADAPTER, "__doc__": factory.__doc__, "__signature__": inspect.signature(factory)}
    return Factory(_NAME, (), {**members, "__init_subclass__": classmethod(no_subclass)})


_SOURCES = {
    "<0.12": f"mcompat.patches.utils.impl.stand_ins:{_NAME}",
    ">=0.12,<0.14": f"{_DISTRIBUTED}.custom_fsdp:{_NAME}",
}

PATCH = Patch(
    id="fsdp-class",
    symptom="ImportError: cannot import name 'FullyShardedDataParallel' from 'megatron.core.distributed.fsdp'",
    when=on(">=0.11"),
    actions=[
        *(alias(f"{_DISTRIBUTED}:{_NAME}", source, when=on(range_)) for range_, source in _SOURCES.items()),
        provide_module(f"{_DISTRIBUTED}.fsdp", {_NAME: f"{_DISTRIBUTED}:{_NAME}"}, when=on("<0.14")),
        replace(f"{_ADAPTER}:{_NAME}", as_class, needed=inspect.isfunction, when=on(">=0.20")),
        alias(f"{_DISTRIBUTED}.fsdp:{_NAME}", f"{_ADAPTER}:{_NAME}", when=on(">=0.21")),
    ],
    covers=[f"{_DISTRIBUTED}.fsdp:{_NAME}"],
    refuses=[f"{_DISTRIBUTED}:{_NAME}"],
)
