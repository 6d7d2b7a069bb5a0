"""A persistent import hook: unlike a one-shot one, it also sees reloads and retried imports."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from mcompat.engine.overlay import Overlay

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
    """Runs the import of each watched module inside `around(module)`.

    `recover` is called when the finder may have been passed over. `settle` is called before any import from a watched
    package, and says whether it did something.
    """

    def __init__(
        self, watched: Collection[str], around: Around, recover: Callable[[], None], settle: Callable[[], bool]
    ) -> None:
        self._watched = watched
        self._packages = {name.partition(".")[0] for name in watched}
        self._around, self._recover, self._settle = around, recover, settle
        self.installed = False
        self._searching: set[tuple[int, str]] = set()

    def install(self) -> None:
        self.uninstall()
        sys.meta_path = [self, *sys.meta_path]
        sys.path_hooks = [self._on_new_folder, *sys.path_hooks]
        self.installed = True

    def uninstall(self) -> None:
        # A new list, because an import in progress may be iterating over the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        sys.path_hooks = [hook for hook in sys.path_hooks if hook != self._on_new_folder]
        self.installed = False

    def _on_new_folder(self, path: str) -> Any:
        """A second way in, for when another tool has restored sys.meta_path or gone ahead of us on it."""
        passed_over = sys.meta_path[0] is not self and not self._packages.isdisjoint(path.split(os.sep))
        if not self.installed or self._searching or not (passed_over or self not in sys.meta_path):
            raise ImportError("not for mcompat")  # how a path hook declines
        self._recover()
        return self.in_folder(path)

    def in_folder(self, path: str) -> Any:
        """The folder's own finder, for the one import that has already gone past our place on sys.meta_path."""
        import pkgutil

        if (real := pkgutil.get_importer(path)) is None:
            raise ImportError("not for mcompat")

        def find_spec(name: str, target: ModuleType | None = None) -> ModuleSpec | None:
            sys.path_importer_cache[path] = real
            return self._hooked(name, real.find_spec(name, target))

        return Overlay(real, find_spec=find_spec)

    def _hooked(self, name: str, spec: ModuleSpec | None) -> ModuleSpec | None:
        if name in self._watched and spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self._around)  # type: ignore[assignment]
        return spec

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        search = (threading.get_ident(), name)
        # Other hooks, wrapt's among them, ask the whole of sys.meta_path again.
        if name.partition(".")[0] not in self._packages or search in self._searching:
            return None
        if not self._settle() and name not in self._watched:  # settling may have supplied this very module
            return None
        self._searching.add(search)
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next((spec for spec in specs if spec is not None), None)
        finally:
            self._searching.discard(search)
        return self._hooked(name, spec)
