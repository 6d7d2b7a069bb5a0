"""Save and restore the generators that a recomputed forward pass draws from: the CPU's, the device's, the tracker's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core.tensor_parallel import random


def restore(host: Any, device: Any, tracked: Any) -> None:
    random.get_cuda_rng_tracker().set_states(tracked)
    torch.set_rng_state(host)
    random._set_cuda_rng_state(device)


@contextmanager
def preserved() -> Iterator[None]:
    before = torch.get_rng_state(), random._get_cuda_rng_state(), random.get_cuda_rng_tracker().get_states()
    try:
        yield
    finally:
        restore(*before)
