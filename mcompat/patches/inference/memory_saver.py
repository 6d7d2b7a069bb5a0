"""From 0.16, importing Megatron switches torch_memory_saver to its "torch" hook mode, and fails if it is in use.

RL stacks run the saver in "preload" mode, the only one that can pause CUDA graphs. The program's choice now stands: the
mode is left alone if the saver is in use, was given a mode, or is preloaded through `LD_PRELOAD`. Otherwise Megatron
sets it as before.

It can go when Megatron sets the mode only where it uses the saver.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager

from mcompat.engine import Patch, around_import, imports

_SAVER = "torch_memory_saver"


def mode_is_chosen(_: object) -> bool:
    try:
        saver = importlib.import_module(_SAVER).torch_memory_saver
    except (ImportError, AttributeError):
        return False
    # The saver keeps its settings here until its first use, and then deletes them.
    settings = getattr(saver, "_impl_ctor_kwargs", None)
    chosen = settings is None or "hook_mode" in settings or _SAVER in os.environ.get("LD_PRELOAD", "")
    return chosen and isinstance(getattr(type(saver), "hook_mode", None), property)


@contextmanager
def keep_mode() -> Iterator[None]:
    saver_class = type(importlib.import_module(_SAVER).torch_memory_saver)
    hook_mode = saver_class.hook_mode
    saver_class.hook_mode = hook_mode.setter(lambda saver, mode: None)
    try:
        yield
    finally:
        saver_class.hook_mode = hook_mode


PATCH = Patch(
    id="memory-saver-mode",
    symptom="AssertionError: Only hook_mode=preload supports pauseable CUDA Graph currently",
    when={"megatron-core": ">=0.16"},
    actions=[
        around_import(
            "megatron.core.inference.contexts.dynamic_context",
            keep_mode,
            needed=mode_is_chosen,
            confirm=imports("hook_mode"),
        )
    ],
)
