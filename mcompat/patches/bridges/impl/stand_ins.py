"""Let one module import a package that is not installed, while every other module still finds it absent."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from mcompat.errors import UnsupportedError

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


_USABLE: dict[str, Any] = {
    "is_quantized": lambda model: False,  # only modelopt quantizes a model, so without it the answer is known
    "jit": lambda kernel: _stand_in(kernel.__name__, "triton"),  # a kernel can be defined, though not launched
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


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
    package = next((package for root, package in _NEEDS.items() if f"{name}.".startswith(f"{root}.")), None)
    try:
        module = builtins.__import__(name, globals, locals, fromlist, level)
    except ImportError:
        if package is None or level:
            raise
        return _stand_in(name if fromlist else name.partition(".")[0], package)
    return _without_mocks(module, fromlist) if name == _CORE_EXTENSION and fromlist else module


@contextmanager
def importing(module: str) -> Iterator[None]:
    """Give the module's own `import` statements stand-ins. sys.modules, which Megatron consults, never has them."""
    namespace = vars(sys.modules[module])
    private = namespace["__builtins__"] = {**vars(builtins), "__import__": _import}
    try:
        yield
    finally:
        # The module's functions keep `private`.
        private["__import__"] = builtins.__import__
        namespace["__builtins__"] = vars(builtins)
