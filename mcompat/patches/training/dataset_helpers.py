"""`compile_helpers()` runs `make` in the package's folder and exits, since no wheel has the Makefile.

The training loops of Megatron-LM and megatron-bridge call it at start-up. Each wheel has the library that it would
build, so without a Makefile the function now only checks that this library imports. A checkout still runs `make`.

It can go when Megatron looks for the library first.
"""

from __future__ import annotations

import importlib
import os
import sys

from mcompat.engine import Function, Patch, mentions, wrap
from mcompat.errors import UnsupportedError

DATASETS = "megatron.core.datasets"


def use_built_library(original: Function) -> Function:
    def compile_helpers() -> None:
        folder = os.path.dirname(sys.modules[f"{DATASETS}.utils"].__file__ or "")
        if os.path.exists(os.path.join(folder, "Makefile")):
            original()
            return
        try:
            importlib.import_module(f"{DATASETS}.helpers_cpp")
        except ImportError as error:
            raise UnsupportedError(
                f"{folder} has no Makefile, and no helpers_cpp library that this Python can import ({error})."
                " Install megatron-core's wheel for this Python, or use a Megatron-LM checkout."
            ) from error

    return compile_helpers


PATCH = Patch(
    id="dataset-helpers-built",
    symptom="make: *** No targets specified and no makefile found.  Stop.",
    when={"megatron-core": ">=0.11"},
    actions=[wrap(f"{DATASETS}.utils:compile_helpers", use_built_library, needed=mentions("make"))],
)
