"""Where the parts of a stored tensor lie, whether it was saved as it is or flattened.

Up to 0.15 the distributed optimizer saves ranges of flattened shards. A tensor of shape S that is cut into a grid G is
then stored with shape (*G, N), N being the size of one cell, and S is kept in a separate record.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from mcompat.distcp.archive import Extent
from mcompat.distcp.pickles import Symbol
from mcompat.errors import UsageError

Shape = tuple[int, ...]


class Chunk(NamedTuple):
    """One saved tensor, at its place in the stored shape."""

    offset: Shape
    shape: Shape
    extent: Extent


class Block(NamedTuple):
    """A box of the real tensor. Its elements, in row-major order, are those of its chunks, one after another."""

    offset: Shape
    shape: Shape
    chunks: list[Chunk]


@dataclass
class StoredTensor:
    key: str
    properties: Symbol
    stored_shape: Shape
    chunks: list[Chunk]
    unflattened_shape: Shape | None = None

    @property
    def shape(self) -> Shape:
        return self.stored_shape if self.unflattened_shape is None else self.unflattened_shape

    @property
    def dtype(self) -> str:
        state = self.properties.state
        name: str = (state["dtype"] if isinstance(state, dict) else state[0]).name
        return name.removeprefix("torch.")

    @functools.cached_property
    def blocks(self) -> dict[Shape, Block]:
        if self.unflattened_shape is None:
            return {chunk.offset: Block(chunk.offset, chunk.shape, [chunk]) for chunk in self.chunks}
        *grid, cell_size = self.stored_shape
        cell = tuple(size // count for size, count in zip(self.shape, grid, strict=False))
        if len(grid) != len(self.shape) or math.prod(cell) != cell_size:
            raise UsageError(f"{self.key} is stored as {self.stored_shape}, which is no flattening of {self.shape}")
        blocks: dict[Shape, Block] = {}
        filled: dict[Shape, int] = {}
        for chunk in sorted(self.chunks):
            offset = tuple(index * size for index, size in zip(chunk.offset, cell, strict=False))
            if chunk.offset[-1] == filled.get(offset, 0):
                blocks.setdefault(offset, Block(offset, cell, [])).chunks.append(chunk)
                filled[offset] = chunk.offset[-1] + chunk.shape[-1]
        if sum(filled.values()) != math.prod(self.shape):
            raise UsageError(f"the checkpoint holds only a part of {self.key}")
        return blocks

    @functools.cached_property
    def _starts(self) -> list[list[int]]:
        return [sorted(set(axis)) for axis in zip(*self.blocks, strict=True)]

    def blocks_near(self, offset: Shape, shape: Shape) -> Iterator[Block]:
        """The blocks that may overlap a box. A mixture of experts has too many to try them all for each box."""
        candidates = [
            starts[max(bisect.bisect_right(starts, first) - 1, 0) : bisect.bisect_left(starts, first + size)]
            for starts, first, size in zip(self._starts, offset, shape, strict=False)
        ]
        return (self.blocks[corner] for corner in itertools.product(*candidates) if corner in self.blocks)
