"""Show the backend to the few modules that need it. It never enters `sys.modules`, where any library would find it."""

from __future__ import annotations

import builtins
import importlib
import sys
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from types import FunctionType, ModuleType
from typing import Any
from unittest.mock import NonCallableMock

from packaging.version import Version

from mcompat.engine import Journal
from mcompat.engine.overlay import Overlay
from mcompat.patches._imports import own_imports
from mcompat.patches.attention._shared import ATTENTION_MODULE
from mcompat.patches.backend._targets import EXTENSION, REPLACEMENTS, SPECS
from mcompat.patches.backend.impl.package import PACKAGE

_SERVED = ("TE", "te_", "fused_apply", "fused_permute", "fused_unpermute", "fused_sort")
_PROVIDER = f"{EXTENSION}_spec_provider"


def get_te_version() -> Version:
    return Version(PACKAGE.__version__)


def is_te_min_version(version: str, check_equality: bool = True) -> bool:
    return get_te_version() >= Version(version) if check_equality else get_te_version() > Version(version)


_VERSION_TESTS = {"get_te_version": get_te_version, "is_te_min_version": is_te_min_version}


class _Extension(ModuleType):
    """Its own code finds `HAVE_TE` true. Whoever else asks goes on to import the package, or to change its layers."""

    @property
    def HAVE_TE(self) -> bool:
        return False

    @HAVE_TE.setter
    def HAVE_TE(self, value: bool) -> None:
        pass


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
    root, *path = name.split(".")
    if root == "transformer_engine" and not level:
        try:
            found = reduce(getattr, path, PACKAGE)
        except AttributeError:
            raise ModuleNotFoundError(f"mcompat's torch backend has no {name}", name=name) from None
        return found if fromlist else PACKAGE
    module = builtins.__import__(name, globals, locals, fromlist, level)
    changed: dict[str, Any] = {"megatron.core.utils": _VERSION_TESTS, EXTENSION: {"HAVE_TE": True}}
    return Overlay(module, **changed[name]) if name in changed and fromlist and "*" not in fromlist else module


@contextmanager
def importing(name: str) -> Iterator[None]:
    if name == EXTENSION:
        sys.modules[name].__class__ = _Extension
    with own_imports(name, _import, lasting=True):
        yield


def run_again(extension: ModuleType, journal: Journal) -> None:
    """For wrappers that were imported before mcompat, and so were built on mocks."""
    namespace, before = vars(extension), dict(vars(extension))
    journal.on_undo(lambda: setattr(extension, "__class__", ModuleType))
    try:
        with importing(EXTENSION):
            exec(_code_of(extension), namespace)
    finally:
        after = dict(namespace)
        namespace.clear()
        namespace.update(before)
    namespace["HAVE_TE"] = after.pop("HAVE_TE")
    journal.on_undo(lambda: namespace.update(HAVE_TE=before["HAVE_TE"]))
    for name, new in after.items():
        old = before.get(name)
        if name not in before or new is not old:
            own = isinstance(old, (type, FunctionType)) and old.__module__ == EXTENSION
            journal.set(extension, name, new, has_copies=own or isinstance(old, NonCallableMock))


def _code_of(module: Any) -> Any:
    return module.__loader__.get_code(module.__name__)


def supply_names(module: ModuleType, journal: Journal) -> None:
    """Bind what the module's `import` statements would have bound with TransformerEngine installed."""
    wanted = _code_of(module).co_names
    sources = [EXTENSION, *(source for source in (_PROVIDER, REPLACEMENTS) if source in wanted)]
    offered = ChainMap(*(vars(importlib.import_module(source)) for source in sources))
    for name in wanted:
        held, value = vars(module).get(name), offered.get(name) if name.startswith(_SERVED) else None
        if value is not None and (held is None or isinstance(held, NonCallableMock)):
            journal.set(module, name, value)
    if module.__name__ == ATTENTION_MODULE:  # its tests of the version choose the local layers' masks too
        return
    for name in _VERSION_TESTS.keys() & wanted:
        journal.set(module, name, _VERSION_TESTS[name])
    if "HAVE_TE" in vars(module):
        # Programs choose their spec by the flag of `gpt_layer_specs`, and must go on getting the one that they had.
        journal.set(module, "HAVE_TE", module.__name__ != SPECS)
