"""Before 0.16, a fork of the random-number tracker inside a fork of the same name starts where the outer one did.

Both then draw the same numbers, such as one dropout mask twice. The inner fork goes on where the outer one stands, and
the outer one where the inner one ended, as on 0.16.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, not_, wrap
from mcompat.patches._declare import on
from mcompat.patches._shadow import attribute

ID = "nested-rng-fork"
_MODULE = "megatron.core.tensor_parallel.random"


def keep_each_stream(original: Function) -> Function:
    @contextlib.contextmanager
    def fork(self: Any, name: str = "model-parallel-rng") -> Iterator[None]:
        module, safe = sys.modules[_MODULE], self.use_cudagraphable_rng
        outer = vars(self).get("_mcompat_forks", ())
        # A graph-safe state is the generator itself, which is never behind.
        is_nested = outer and not safe
        if is_nested:
            self.states_[outer[-1]] = module._get_cuda_rng_state()
            if name in outer:
                corrected(ID, f"a nested fork of {name!r} would repeat its random numbers")
        try:
            with attribute(self, "_mcompat_forks", (*outer, name)), original(self, name):
                yield
        finally:
            if is_nested:
                module._set_cuda_rng_state(self.states_[outer[-1]])

    return fork


PATCH = Patch(
    id=ID,
    symptom="Nested get_cuda_rng_tracker().fork() calls draw the same random numbers",
    when=on(">=0.11,<0.16"),
    kind="correction",
    actions=[
        wrap(f"{_MODULE}:CudaRNGStatesTracker.fork", keep_each_stream, needed=not_(mentions("_current_state_name")))
    ],
)
