"""Read and write pickles without importing or calling anything that they name.

Each class or function in a pickle becomes an empty subclass of `Symbol`, and each call of one becomes an instance
that records its arguments. Writing such a tree back gives a pickle that means the same.
"""

from __future__ import annotations

import copyreg
import functools
import io
import pickle
from typing import Any, ClassVar, NamedTuple

from mcompat.errors import UsageError


class Symbol:
    __slots__ = ("args", "called", "elements", "pairs", "state")
    name: ClassVar[str]
    location: ClassVar[tuple[str, str]]

    args: tuple[Any, ...]
    called: bool  # false if the pickle only allocates the object
    state: Any
    elements: tuple[Any, ...]
    pairs: tuple[tuple[Any, Any], ...]

    def __new__(cls, *args: Any) -> Symbol:
        self = super().__new__(cls)
        self.args, self.called, self.state, self.elements, self.pairs = args, False, None, (), ()
        return self

    def __init__(self, *args: Any) -> None:
        self.called = True

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def extend(self, elements: Any) -> None:
        self.elements += tuple(elements)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs += ((key, value),)


class Storage(NamedTuple):
    """How `torch.save` refers to a tensor's bytes, which lie outside the pickle."""

    tag: str
    kind: type[Symbol]
    member: str
    device: str
    numel: int


@functools.cache
def symbol(module: str, name: str) -> type[Symbol]:
    return type("Symbol", (Symbol,), {"__slots__": (), "name": f"{module}.{name}", "location": (module, name)})


def instance(module: str, name: str, **attributes: Any) -> Symbol:
    """Stands for an object of a plain class or a dataclass."""
    made = Symbol.__new__(symbol(module, name))
    made.state = attributes
    return made


class _Unpickler(pickle.Unpickler):
    names: set[str]

    def find_class(self, module: str, name: str) -> type[Symbol]:
        self.names.add(f"{module}.{name}")
        return symbol(module, name)

    def persistent_load(self, reference: Any) -> Storage:
        return Storage(*reference)


def loads(data: bytes, where: object) -> tuple[Any, set[str]]:
    """The pickle's value, and every name that it would have imported."""
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.names = set()
    try:
        return unpickler.load(), unpickler.names
    except Exception as error:  # a damaged pickle can raise anything
        raise UsageError(f"{where} is damaged: {type(error).__name__}: {error}") from error


# The pickler that is written in C refuses to name a class that it cannot import.
class _Pickler(pickle._Pickler):
    def save_global(self, value: Any, name: str | None = None) -> None:
        if not (isinstance(value, type) and issubclass(value, Symbol)):
            super().save_global(value, name)  # type: ignore[misc]
            return
        self.write(pickle.GLOBAL + "{}\n{}\n".format(*value.location).encode())  # type: ignore[attr-defined]
        self.memoize(value)  # type: ignore[attr-defined]

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Symbol):
            return NotImplemented
        allocate = copyreg.__newobj__, (type(value), *value.args)  # type: ignore[attr-defined]
        make = (type(value), value.args) if value.called else allocate
        return *make, value.state, iter(value.elements), iter(value.pairs)

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        return tuple(value) if isinstance(value, Storage) else None


def dumps(value: Any, protocol: int) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream, protocol).dump(value)
    return stream.getvalue()
