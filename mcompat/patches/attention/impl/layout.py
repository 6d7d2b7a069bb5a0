"""Where each of a rank's tokens lies in the batch, and which keys it attends to."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch


class Slot(NamedTuple):
    """A sequence of `length` tokens from `start`, followed by padding up to `size`."""

    start: int
    length: int
    size: int


class Run(NamedTuple):
    """Adjacent tokens of one slot that one rank holds: all real, or all padding."""

    slot: Slot
    position: int
    length: int

    @property
    def start(self) -> int:
        return self.slot.start + self.position

    @property
    def is_padding(self) -> bool:
        return self.position >= self.slot.length

    def keys(self, causal: bool) -> tuple[int, int]:
        """The start and length of the keys that the run can see. Padding sees itself, and nothing else sees it."""
        if self.is_padding:
            return self.start, self.length
        return self.slot.start, self.position + self.length if causal else self.slot.length


@dataclass(frozen=True)
class Segments:
    """Independent attention problems, laid end to end. A causal segment's last query sees its last key."""

    query_lengths: list[int]
    key_lengths: list[int]
    query_bounds: Any
    key_bounds: Any
    longest_query: int
    longest_key: int
    key_rows: Any  # which of the keys gathered from all ranks fill the segments; None on one rank


class Layout:
    def __init__(self, slots: Sequence[Slot], group: Any, device: Any) -> None:
        self.slots, self.group, self.device = slots, group, device
        self.rank: int = 0 if group is None else group.rank()
        self.ranks: int = 1 if group is None else group.size()
        self.total = sum(slot.size for slot in slots)
        self.tokens = self.total // self.ranks
        self.longest = max(slot.length for slot in slots)
        self.runs = list(self._runs_of(self.rank))
        self._segments: dict[bool, Segments] = {}

    def _runs_of(self, rank: int) -> Iterator[Run]:
        for slot in self.slots:
            # Megatron cuts a slot into two chunks for each rank, which gets one from each end.
            size = slot.size if self.ranks == 1 else slot.size // (2 * self.ranks)
            for chunk in (0,) if self.ranks == 1 else (rank, 2 * self.ranks - 1 - rank):
                first, last = chunk * size, (chunk + 1) * size
                split = min(max(slot.length, first), last)
                yield from (Run(slot, a, b - a) for a, b in ((first, split), (split, last)) if a < b)

    def _ranges(self, ranges: Sequence[tuple[int, int]]) -> Any:
        """The integers of each `(start, length)`, end to end."""
        lengths = [length for _, length in ranges]
        *offsets, size = accumulate(lengths, initial=0)
        shifts = [start - offset for (start, _), offset in zip(ranges, offsets, strict=True)]
        shift, repeats = torch.tensor([shifts, lengths], device=self.device)
        return torch.arange(size, device=self.device) + shift.repeat_interleave(repeats, output_size=size)

    @cached_property
    def rows(self) -> Any:
        """Each token's index in the whole batch."""
        return self._ranges([(run.start, run.length) for run in self.runs])

    @cached_property
    def _unclamped_positions(self) -> Any:
        return self._ranges([(self.total if run.is_padding else run.position, run.length) for run in self.runs])

    @cached_property
    def padding(self) -> Any:
        """True for padding, shaped to mask [tokens, heads, channels]; None if this rank has none."""
        if not any(run.is_padding for run in self.runs):
            return None
        return (self._unclamped_positions >= self.total)[:, None, None]

    @cached_property
    def positions(self) -> Any:
        """Each token's position in its sequence. Padding gets one that every rotary table has."""
        return self._unclamped_positions.clamp(max=max(self.longest - 1, 0))

    def segments(self, causal: bool) -> Segments:
        if causal not in self._segments:
            keys = [run.keys(causal) for run in self.runs]
            lengths = [run.length for run in self.runs], [length for _, length in keys]
            bounds = [list(accumulate(each, initial=0)) for each in lengths]
            query_bounds, key_bounds = torch.tensor(bounds, dtype=torch.int32, device=self.device)
            rows = None if self.ranks == 1 else self.gathered_rows[self._ranges(keys)]
            self._segments[causal] = Segments(
                *lengths, query_bounds, key_bounds, max(lengths[0]), max(lengths[1]), rows
            )
        return self._segments[causal]

    @cached_property
    def gathered_rows(self) -> Any:
        """Where each token of the batch lies once all ranks' tokens are laid end to end."""
        runs = [run for rank in range(self.ranks) for run in self._runs_of(rank)]
        return self._ranges([(run.start, run.length) for run in runs]).argsort()
