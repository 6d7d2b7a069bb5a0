"""Make `parallel_state` report another pipeline position for the length of one call."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from mcompat.errors import UsageError

# The `vp_stage` of the call in progress, for the layers that an old release builds without passing it on.
enclosing_stage: ContextVar[int | None] = ContextVar("enclosing_stage", default=None)


def parallel_state() -> Any:
    return importlib.import_module("megatron.core.parallel_state")


@contextmanager
def _globals_set(**values: int | None) -> Iterator[None]:
    # Not through the setters: they warn from 0.13, and no getter tells an override from the group's own rank.
    state = vars(parallel_state())
    before = {name: state[name] for name in values}
    state.update(values)
    try:
        yield
    finally:
        state.update(before)


@contextmanager
def at_vp_stage(vp_stage: int | None, config: Any = None) -> Iterator[None]:
    """Releases that take `vp_stage` read the number of stages from the config, so the config wins here too."""
    if vp_stage is None:
        yield
        return
    size = getattr(config, "virtual_pipeline_model_parallel_size", None)
    size = size or parallel_state().get_virtual_pipeline_model_parallel_world_size()
    if size is not None and vp_stage not in range(size):
        raise UsageError(f"vp_stage={vp_stage!r} is out of range: there are {size} virtual pipeline stages")
    token = enclosing_stage.set(vp_stage)
    try:
        with _globals_set(
            _VIRTUAL_PIPELINE_MODEL_PARALLEL_RANK=vp_stage, _VIRTUAL_PIPELINE_MODEL_PARALLEL_WORLD_SIZE=size
        ):
            yield
    finally:
        enclosing_stage.reset(token)


@contextmanager
def at_pp_rank(pp_rank: int | None, config: Any) -> Iterator[None]:
    """Needs no process group, like the releases that take `pp_rank`."""
    if pp_rank is None:
        yield
        return
    with _globals_set(
        _MPU_PIPELINE_MODEL_PARALLEL_RANK=pp_rank,
        _MPU_PIPELINE_MODEL_PARALLEL_WORLD_SIZE=config.pipeline_model_parallel_size,
    ):
        yield


def with_sizes(pp_size: int | None, vp_size: int | None) -> AbstractContextManager[None]:
    return _globals_set(
        _MPU_PIPELINE_MODEL_PARALLEL_WORLD_SIZE=pp_size, _VIRTUAL_PIPELINE_MODEL_PARALLEL_WORLD_SIZE=vp_size
    )
