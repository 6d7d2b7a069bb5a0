"""Let one module import a package that is not installed, while every other module still finds it absent."""

from __future__ import annotations

import builtins
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, NoReturn

from mcompat.errors import UnsupportedError
from mcompat.patches._imports import own_imports

_CORE_EXTENSION = "megatron.core.extensions.transformer_engine"
_NEEDS = {
    "transformer_engine": "TransformerEngine",
    _CORE_EXTENSION: "TransformerEngine",
    "triton": "triton",
    "modelopt": "modelopt",
    "megatron.core.post_training.modelopt": "modelopt",
}


def needs(what: str, package: str = "TransformerEngine", layers: bool = False) -> NoReturn:
    remedy = " MCOMPAT_BACKEND=torch serves its layers in plain torch." if layers else ""
    raise UnsupportedError(f"{what} needs {package}, which is not installed.{remedy}")


class _StandIn(type):
    """Serves as a module, a base class or an annotation. Calling it, or a class derived from it, is refused."""

    _package: str

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_") or "_package" not in vars(cls):
            raise AttributeError(name)
        found = _USABLE.get(name) or _stand_in(f"{cls.__name__}.{name}", cls._package)
        setattr(cls, name, found)
        return found

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        needs(cls.__name__, cls._package)

    def __getitem__(cls, grid: Any) -> NoReturn:
        needs(cls.__name__, cls._package)


def _stand_in(name: str, package: str) -> _StandIn:
    return _StandIn(name, (), {"_package": package})


def _restore_modelopt_state(model: Any, state_dict: Any) -> None:
    if "modelopt_state" in state_dict:
        needs("A checkpoint with modelopt's state", "modelopt")


def _jit(kernel: Any = None, **options: Any) -> Any:
    """A kernel can be defined, though not launched."""
    return _jit if kernel is None else _stand_in(kernel.__name__, "triton")


_USABLE: dict[str, Any] = {
    # Only modelopt quantizes or distils a model, so without it these answers are known.
    "is_quantized": lambda model: False,
    **dict.fromkeys(
        ("get_tensor_shapes_adjust_fn_for_distillation", "save_modelopt_state", "save_sharded_modelopt_state"),
        lambda *args, **kwargs: None,
    ),
    "restore_modelopt_state": _restore_modelopt_state,
    "jit": _jit,
    "monkey_patch_torch_reductions": lambda: None,  # it prepares tensors for sending to SGLang
}


def _without_mocks(module: Any, names: Any) -> Any:
    """Megatron's TransformerEngine wrappers are mocks or None without it, and neither can be a base class."""
    from unittest.mock import NonCallableMock

    copy = _stand_in(module.__name__, "TransformerEngine")
    for name in names:
        value = getattr(module, name, None)
        if value is not None and not isinstance(value, NonCallableMock):
            setattr(copy, name, value)
    return copy


def importing(module: str, packages: Mapping[str, str] = _NEEDS) -> AbstractContextManager[None]:
    """Give the module's own `import` statements stand-ins. sys.modules, which Megatron consults, never has them."""

    def import_(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        package = next((package for root, package in packages.items() if f"{name}.".startswith(f"{root}.")), None)
        try:
            found = builtins.__import__(name, globals, locals, fromlist, level)
        except ImportError:
            if package is None or level:
                raise
            absent = _stand_in(name if fromlist else name.partition(".")[0], package)
            for private in (each for each in fromlist or () if each.startswith("_")):
                setattr(absent, private, _stand_in(f"{name}.{private}", package))
            return absent
        return _without_mocks(found, fromlist) if package and name == _CORE_EXTENSION and fromlist else found

    return own_imports(module, import_)
