"""Importing 0.15 compiles a CUDA extension that only dynamic inference with unified memory uses.

Every rank runs the compiler or waits on its lock file, which a killed job leaves behind for good. The build now waits
until something asks whether unified memory is available, as it does from 0.16.
"""

from __future__ import annotations

import functools
import runpy
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NoReturn

from mcompat.engine import Patch, around_import

_MODULE = "megatron.core.inference.unified_memory"


class BuiltOnDemand:
    """Stands for `has_unified_memory`, which Megatron tests before each use of the allocator."""

    def __init__(self, module: ModuleType) -> None:
        self.module = module

    @functools.cached_property
    def available(self) -> bool:
        built = runpy.run_path(str(self.module.__file__))
        vars(self.module).update(_alloc=built["_alloc"], _mod=built.get("_mod"))
        return bool(built["has_unified_memory"])

    def __bool__(self) -> bool:
        return self.available


@contextmanager
def defer_build() -> Iterator[None]:
    from torch.utils import cpp_extension

    def not_now(*args: Any, **kwargs: Any) -> NoReturn:
        raise ImportError("deferred")  # the module takes this for a machine without a compiler

    compile_, module = cpp_extension.load_inline, sys.modules[_MODULE]
    cpp_extension.load_inline = not_now
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Failed to create unified memory mempool")
            yield
    finally:
        cpp_extension.load_inline = compile_
    vars(module).update(load_inline=compile_, has_unified_memory=BuiltOnDemand(module))


def builds_on_import(module: Any) -> bool:
    """The module has not run yet, so look at the names that its top level uses."""
    return {"_mod", "has_unified_memory"} <= set(module.__loader__.get_code(_MODULE).co_names)


PATCH = Patch(
    id="deferred-unified-memory",
    symptom="import megatron.core runs a C++ compiler, or hangs on its lock file",
    when={"megatron-core": ">=0.15,<0.16"},
    actions=[around_import(_MODULE, defer_build, needed=builds_on_import)],
)
