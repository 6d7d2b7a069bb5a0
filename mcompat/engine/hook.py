"""A persistent import hook: unlike a one-shot one, it also sees reloads and retried imports."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Around = Callable[[ModuleType], AbstractContextManager[object]]


class _Loader:
    def __init__(self, real: Any, around: Around) -> None:
        self._real = real
        self._around = around

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        # Code that inspects the module later should see its real loader.
        if module.__spec__ is not None and module.__spec__.loader is self:  # type: ignore[comparison-overlap]
            module.__spec__.loader = module.__loader__ = self._real
        with self._around(module):
            self._real.exec_module(module)


class Finder:
    """Runs the import of each watched module inside `around(module)`."""

    def __init__(self, watched: Collection[str], around: Around) -> None:
        self._watched = watched
        self._around = around
        self._searching: set[tuple[int, str]] = set()

    def install(self) -> None:
        self.uninstall()
        sys.meta_path = [self, *sys.meta_path]

    def uninstall(self) -> None:
        # A new list, because an import in progress may be iterating over the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        search = (threading.get_ident(), name)
        # Other hooks, wrapt's among them, ask the whole of sys.meta_path again.
        if name not in self._watched or search in self._searching:
            return None
        self._searching.add(search)
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next((spec for spec in specs if spec is not None), None)
        finally:
            self._searching.discard(search)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self._around)  # type: ignore[assignment]
        return spec
