"""What a checkpoint has to look like for one release. Making a plan reads no tensor data."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NoReturn

from mcompat.distcp import allow_list, archive
from mcompat.distcp.archive import Archive, Extent
from mcompat.distcp.pickles import Symbol
from mcompat.distcp.releases import Series, name_of
from mcompat.distcp.stored import COMMON_KEY, INDEX, Checkpoint
from mcompat.distcp.tensors import Shape, StoredTensor
from mcompat.errors import UnsupportedError


@dataclass
class Part:
    """One tensor to save: the elements of `sources`, one after another."""

    offset: Shape
    shape: Shape
    sources: list[Extent]
    is_unchanged: bool = False


@dataclass
class PlannedTensor:
    properties: Symbol
    stored_shape: Shape
    parts: list[Part]
    unflattened_shape: Shape | None = None

    @classmethod
    def as_stored(cls, tensor: StoredTensor) -> PlannedTensor:
        parts = [Part(chunk.offset, chunk.shape, [chunk.extent], is_unchanged=True) for chunk in tensor.chunks]
        return cls(tensor.properties, tensor.stored_shape, parts, tensor.unflattened_shape)

    @classmethod
    def unflattened(cls, tensor: StoredTensor) -> PlannedTensor:
        blocks = tensor.blocks.values()
        parts = [Part(block.offset, block.shape, [chunk.extent for chunk in block.chunks]) for block in blocks]
        return cls(tensor.properties, tensor.shape, parts)

    @classmethod
    def flattened(cls, tensor: StoredTensor) -> PlannedTensor:
        cell = tensor.chunks[0].shape
        grid = tuple(size // max(part, 1) for size, part in zip(tensor.shape, cell, strict=True))
        if {chunk.shape for chunk in tensor.chunks} != {cell} or len(tensor.chunks) != math.prod(grid):
            raise UnsupportedError(f"{tensor.key} is cut into unequal shards, which the flattened format cannot hold")
        shape = (1,) * len(cell) + (math.prod(cell),)
        parts = [
            Part((*(start // size for start, size in zip(chunk.offset, cell, strict=True)), 0), shape, [chunk.extent])
            for chunk in tensor.chunks
        ]
        return cls(tensor.properties, (*grid, shape[-1]), parts, tensor.shape)


@dataclass
class Plan:
    """Starts as the checkpoint is. The steps in `translation` edit it, and the common state in place."""

    source: Checkpoint
    target: Series
    allowed: Collection[str] = ()
    tensors: dict[str, PlannedTensor] = field(init=False)
    objects: dict[str, Extent | Archive] = field(init=False)  # an archive is written anew from its value
    changes: list[str] = field(default_factory=list)  # each is something that the unpatched target cannot load
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.source.check()
        self.require_listed(self.source.index_names, self.source.folder / INDEX)
        self.require_listed(self.source.common_archive.names, self.source.common_archive.source)
        self.tensors = {key: PlannedTensor.as_stored(tensor) for key, tensor in self.source.tensors.items()}
        self.objects = {key: extent for key, extent in self.source.objects.items() if key != COMMON_KEY}

    def require_listed(self, names: Collection[str], where: object) -> None:
        if unlisted := [name for name in allow_list.unlisted(names) if name not in self.allowed]:
            raise UnsupportedError(
                f"{where} names {', '.join(unlisted)}, which is not on the allow-list. Nothing was run. "
                "If you trust the checkpoint, pass each name with --allow."
            )

    def edit(self, key: str) -> Any:
        """The value of a saved object, to be changed in place."""
        if isinstance(extent := self.objects[key], Extent):
            self.objects[key] = opened = archive.read(extent)
            self.require_listed(opened.names, f"{key} in {extent}")
        return self.objects[key].value  # type: ignore[union-attr]

    def rename(self, names: dict[str, str]) -> None:
        renamed = {names.get(key, key): tensor for key, tensor in self.tensors.items()}
        if len(renamed) != len(self.tensors):
            self.refuse(
                f"it holds some state under two names, such as {next(k for k in names if names[k] in self.tensors)}"
            )
        self.tensors = renamed

    def changed(self, what: str) -> None:
        if what not in self.changes:
            self.changes.append(what)

    def refuse(self, why: str) -> NoReturn:
        raise UnsupportedError(f"{self.source.folder} cannot be converted for {name_of(self.target)}: {why}")

    @property
    def common(self) -> Archive:
        return dataclasses.replace(self.source.common_archive, value=self.source.common)
