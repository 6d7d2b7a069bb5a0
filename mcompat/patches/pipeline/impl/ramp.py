"""A global batch size that grows in equal steps, under the names that Megatron had for it."""

from __future__ import annotations

from megatron.core.num_microbatches_calculator import NumMicroBatchesCalculator

from mcompat.errors import UsageError


class Ramp(NumMicroBatchesCalculator):
    def __init__(
        self,
        global_batch_size: int,
        micro_batch_size: int,
        data_parallel_size: int,
        decrease_batch_size_if_needed: bool,
        rank: int,
        start_global_batch_size: int,
        batch_size_increment: int,
        ramup_samples: int,
    ) -> None:
        super().__init__()
        ramp = start, increment, samples = start_global_batch_size, batch_size_increment, ramup_samples
        full = global_batch_size
        if not 0 < start <= full or increment <= 0 or samples < 0 or (full - start) % increment:
            raise UsageError(f"rampup_batch_size={ramp!r} does not lead to the global batch size {full} in whole steps")
        self.start_global_batch_size, self.batch_size_increment, self.ramup_samples = ramp
        self.global_batch_size, self.micro_batch_size = full, micro_batch_size
        self.data_parallel_size, self.rank = data_parallel_size, rank
        self.micro_batch_times_data_parallel_size = micro_batch_size * data_parallel_size
        self.decrease_batch_size_if_needed = decrease_batch_size_if_needed
        self.update(0, consistency_check=False)

    def update(self, consumed_samples: int, consistency_check: bool, verbose: bool = False) -> None:
        start, increment, samples = self.start_global_batch_size, self.batch_size_increment, self.ramup_samples
        size, unit = self.global_batch_size, self.micro_batch_times_data_parallel_size
        rounds = self.decrease_batch_size_if_needed
        if consumed_samples <= samples and samples and (steps := (size - start) // increment):
            size = start + increment * int(consumed_samples / (samples / steps))
        if consistency_check and size % unit and not rounds:
            raise UsageError(f"the ramp's batch size {size} is no multiple of micro-batch size times replicas, {unit}")
        self.num_micro_batches, self.current_global_batch_size = size // unit, size
        self.current_running_global_batch_size = size - size % unit if rounds else size
