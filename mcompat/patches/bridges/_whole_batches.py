"""Refuse context parallelism for a vision model that was written for whole batches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mcompat.engine import Function, refuse


def refusing_context_parallelism(model: str, package: str, since: str | None = None) -> Callable[[Function], Function]:
    def make(original: Function) -> Function:
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            if self.config.context_parallel_size > 1:
                why = "the model neither divides a batch nor counts the positions of a divided one"
                refuse(f"Context parallelism for {model}", why=why, since=since, package=package)
            return original(self, *args, **kwargs)

        return forward

    return make
