"""A global batch size that grows in equal steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from megatron.core.num_microbatches_calculator import NumMicroBatchesCalculator

from mcompat.errors import UsageError


class Ramp(NumMicroBatchesCalculator):
    def __init__(self, ramp: Sequence[Any], full: int, micro_batch_size: int, replicas: int, rounds: bool) -> None:
        super().__init__()
        try:
            self.start, self.increment, self.samples = map(int, ramp)
        except (TypeError, ValueError):
            raise UsageError(
                f"rampup_batch_size takes a start, an increment and a number of samples, not {ramp!r}"
            ) from None
        if (
            not 0 < self.start <= full
            or self.increment <= 0
            or self.samples < 0
            or (full - self.start) % self.increment
        ):
            raise UsageError(f"rampup_batch_size={ramp!r} does not lead to the global batch size {full} in whole steps")
        self.global_batch_size, self.micro_batch_size, self.data_parallel_size = full, micro_batch_size, replicas
        self.rounds = rounds
        self.update(0, consistency_check=False)

    def update(self, consumed_samples: int, consistency_check: bool, verbose: bool = False) -> None:
        size, unit = self.global_batch_size, self.micro_batch_size * self.data_parallel_size
        if consumed_samples <= self.samples and self.samples and (steps := (size - self.start) // self.increment):
            size = self.start + self.increment * int(consumed_samples / (self.samples / steps))
        if consistency_check and size % unit and not self.rounds:
            raise UsageError(f"the ramp's batch size {size} is no multiple of micro-batch size times replicas, {unit}")
        self.num_micro_batches, self.current_global_batch_size = size // unit, size
        self.current_running_global_batch_size = size - size % unit if self.rounds else size
