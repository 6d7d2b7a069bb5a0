"""Megatron's FSDP wrapper moved twice, and from 0.20 it is a function, which `isinstance` rejects.

`FullyShardedDataParallel` is importable from `distributed` and `distributed.fsdp`, and is a class, on every release:

- 0.11 has no such wrapper. The class has no instances and refuses to make one.
- On 0.12 and 0.13 it is the class in `distributed.custom_fsdp`.
- From 0.20 calling it runs Megatron's factory, and either implementation counts as its instance. Subclassing it is
  refused. 0.21 gets the name in `distributed.fsdp` back.

`distributed.custom_fsdp` and `fsdp.mcore_fsdp_adapter` give that same class where they are absent. From 0.14 Megatron
accepts `use_custom_fsdp` and reads only `use_megatron_fsdp`, so wrapping a model with the first sets the second.
0.14's wrapper reads internals that newer torch, such as 2.13, no longer has. There it is refused.

It can go when frameworks stop naming the wrapper in `isinstance`.
"""

from __future__ import annotations

import inspect
import sys
from typing import Any

from mcompat.engine import Function, Patch, alias, has_parameter, provide_module, refuse, replace, wrap
from mcompat.patches._declare import on
from mcompat.patches.attention._shared import Argument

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


def read_old_flag(original: Function) -> Function:
    configuration = Argument(original, "ddp_config")

    def __init__(*args: Any, **kwargs: Any) -> None:
        config = configuration.get(args, kwargs)
        if getattr(config, "use_custom_fsdp", False):
            config.use_megatron_fsdp = True
        try:
            original(*args, **kwargs)
        except AttributeError as error:
            if error.name != "child_to_root_mapping":
                raise
            refuse(
                "Megatron's FSDP on this torch", since="0.15", why="0.14 reads device meshes as older torch kept them"
            )

    return __init__


_WRAPPER = {_NAME: f"{_DISTRIBUTED}:{_NAME}"}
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
        provide_module(f"{_DISTRIBUTED}.fsdp", _WRAPPER, when=on("<0.14")),
        provide_module(_ADAPTER, _WRAPPER, when=on("<0.14"), after=_DISTRIBUTED),
        provide_module(f"{_DISTRIBUTED}.custom_fsdp", _WRAPPER, when=on("<0.12")),
        provide_module(f"{_DISTRIBUTED}.custom_fsdp", {_NAME: f"{_ADAPTER}:{_NAME}"}, when=on(">=0.14")),
        *(
            wrap(f"{_ADAPTER}:{name}.__init__", read_old_flag, needed=has_parameter("ddp_config"), when=on(range_))
            for name, range_ in ((_NAME, ">=0.14,<0.20"), (f"{_NAME}V1", ">=0.20"))
        ),
        replace(f"{_ADAPTER}:{_NAME}", as_class, needed=inspect.isfunction, when=on(">=0.20")),
        alias(f"{_DISTRIBUTED}.fsdp:{_NAME}", f"{_ADAPTER}:{_NAME}", when=on(">=0.21")),
    ],
    covers=[f"{module}:{_NAME}" for module in (f"{_DISTRIBUTED}.fsdp", f"{_DISTRIBUTED}.custom_fsdp", _ADAPTER)],
    refuses=[f"{_DISTRIBUTED}:{_NAME}"],
)
