"""Whether the global virtual rank says anything, which decides what a stage predicate without arguments is asking.

It does not once a module has been built for another stage, and it does again as soon as it is set.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from mcompat.engine import Function

rank = SimpleNamespace(stale=False)  # one for the process, like the rank itself


def note_built(vp_stage: int | None) -> None:
    from mcompat.patches.pipeline.impl.position import parallel_state

    if vp_stage not in (None, parallel_state().get_virtual_pipeline_model_parallel_rank() or 0):
        rank.stale = True


def note_set(original: Function) -> Function:
    def set_rank(*args: Any, **kwargs: Any) -> Any:
        rank.stale = False
        return original(*args, **kwargs)

    return set_rank


def call(stale: bool, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    before, rank.stale = rank.stale, stale
    try:
        return function(*args, **kwargs)
    finally:
        rank.stale = before
