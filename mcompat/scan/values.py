"""What a term means on one release. `None` is a value that we know nothing about."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from mcompat.scan.terms import Class, Function, Module

PACKAGES = CORE_PACKAGE, TRAINING_PACKAGE, BRIDGE_PACKAGE = "megatron.core", "megatron.training", "megatron.bridge"


def package_of(location: str) -> str:
    """The first two parts of the module's name."""
    return ".".join(location.partition(":")[0].split(".", 2)[:2])


def in_core(location: str) -> bool:
    return location == CORE_PACKAGE or location.startswith((f"{CORE_PACKAGE}.", f"{CORE_PACKAGE}:"))


@dataclass(frozen=True)
class Foreign:
    """A name from outside Megatron and the scanned code, such as `inspect.signature`."""

    name: str


@dataclass(frozen=True)
class Known:
    """A plain Python value. Only one that `varies` with the release can decide a branch."""

    value: Any
    varies: bool = False


@dataclass(frozen=True)
class Undecided:
    """Depends on the release in a way that we cannot compute."""


UNDECIDED = Undecided()


@dataclass(frozen=True)
class Instance:
    cls: Class
    skip: int = 0  # 1 for `super()`
    exact: bool = field(default=False, compare=False)  # as opposed to perhaps being of a subclass


@dataclass(frozen=True)
class Callee:
    """A function as a caller sees it: without `self`, and with the places where a patch may name it."""

    name: str
    parameters: tuple[str, ...]
    locations: tuple[str, ...]
    function: Function | None = None  # None for a dataclass's generated constructor
    exact: bool = True


@dataclass(frozen=True)
class Maybe:
    """This value on one path, and None or something unknown on another."""

    value: Value


@dataclass(frozen=True)
class Cover:
    """Something that a patch supplies. With `refuses`, it is only let through."""

    patch: str
    refuses: bool = False
    source: str | None = None


@dataclass(frozen=True)
class Problem:
    """Why a use fails. One that is not `certain` counts only if the same use works on another release."""

    kind: str
    name: str
    message: str
    error: str  # the exception that Python raises, if any
    certain: bool = True


Value = Module | Class | Function | Foreign | Known | Undecided | Instance | Callee | Maybe | Cover | Problem | None
