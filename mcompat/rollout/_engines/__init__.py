"""One adapter for each kind of engine. An engine's package is imported only once the program has made one."""

from __future__ import annotations

import importlib

from mcompat.errors import UsageError
from mcompat.rollout._engines.base import Engine

_CLASSES = {("vllm", "LLM"), ("sglang", "Engine"), ("transformers", "PreTrainedModel")}


def adapt(engine: object) -> Engine:
    for base in type(engine).__mro__:
        package = base.__module__.partition(".")[0]
        if (package, base.__name__) in _CLASSES:
            adapter: Engine = importlib.import_module(f"{__name__}.for_{package}").Adapter(engine)
            return adapter
    raise UsageError(
        "the engine must be a vllm.LLM, an sglang.Engine, a transformers model or None, "
        f"not a {type(engine).__module__}.{type(engine).__qualname__}"
    )
