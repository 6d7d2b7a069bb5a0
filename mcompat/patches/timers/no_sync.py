"""A real timer synchronises the device at each start and stop, and can wait at a barrier.

With this opt-in patch timers do neither, so they no longer slow the step. They then measure the host's time, not the
device's, which is why it is opt-in. The patch can go if Megatron gains such an option.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Patch, replace
from mcompat.engine.overlay import Overlay, is_real_module


def _do_not_wait(*args: Any, **kwargs: Any) -> None:
    pass


def without_waiting(torch: Any) -> Overlay:
    return Overlay(
        torch,
        cuda=Overlay(torch.cuda, synchronize=_do_not_wait),
        distributed=Overlay(torch.distributed, barrier=_do_not_wait),
    )


PATCH = Patch(
    id="timers-no-sync",
    symptom="A training step is slower with timers than without",
    when={"megatron-core": ">=0.11"},
    opt_in=True,
    actions=[replace("megatron.core.timers:torch", without_waiting, needed=is_real_module)],
)
