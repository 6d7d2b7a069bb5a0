"""Answer the `import` statements of one module, while every other module and `sys.modules` stay as they are."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from mcompat.engine import Function


@contextmanager
def own_imports(module: str, import_: Function, lasting: bool = False) -> Iterator[None]:
    """For `around_import`. With `lasting`, the imports inside the module's functions are answered too."""
    namespace = vars(sys.modules[module])
    # The module's functions keep `private`.
    private = namespace["__builtins__"] = {**vars(builtins), "__import__": import_}
    try:
        yield
    finally:
        if not lasting:
            private["__import__"] = builtins.__import__
            namespace["__builtins__"] = vars(builtins)
