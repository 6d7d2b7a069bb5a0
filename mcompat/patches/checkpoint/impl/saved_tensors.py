"""Where each format keeps the state of the parameters that one rank's distributed optimizer holds."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch

from mcompat.distcp import archive, remainders
from mcompat.distcp.archive import Extent
from mcompat.distcp.optimizers import BUFFER_TYPE, BY_PARAMETER, GATHERED, MAIN_WEIGHTS
from mcompat.distcp.stored import Checkpoint
from mcompat.distcp.tensors import StoredTensor
from mcompat.errors import UnsupportedError, UsageError
from mcompat.patches.checkpoint.impl import reader
from mcompat.patches.checkpoint.impl.common_state import load_object
from mcompat.patches.checkpoint.impl.request import Request


class Piece(NamedTuple):
    """The range of one flattened parameter that this rank optimizes."""

    parameter: torch.Tensor
    span: slice
    buffer: int
    bucket: int
    start_in_bucket: int

    @property
    def length(self) -> int:
        return int(self.span.stop - self.span.start)

    def first(self, count: int) -> Piece:
        return self._replace(span=slice(self.span.start, self.span.start + min(self.length, count)))


def pieces(optimizer: Any) -> Iterator[Piece]:
    for buffer, by_type in enumerate(optimizer.gbuf_ranges):
        for buckets in by_type.values():
            for bucket, ranges in enumerate(buckets):
                for parameter, where in ranges["param_map"].items():
                    span = slice(where["param"].start, where["param"].end)
                    yield Piece(parameter, span, buffer, bucket, where["gbuf_world_in_bucket"].start)


def _bucket_sizes(per_buffer: list[dict[Any, list[int]]]) -> list[list[int]]:
    return [list(sizes) for by_type in per_buffer for sizes in by_type.values()]


@dataclass
class SavedTensors:
    """One saved distributed optimizer, as seen by the rank that made `request`. States have Megatron's names."""

    checkpoint: Checkpoint
    request: Request
    format: str
    scope: str  # what the program put before the optimizer's keys
    chain: str  # and what a chained optimizer did

    def read(self, piece: Piece, state: str) -> torch.Tensor:
        raise NotImplementedError

    def check(self, piece: Piece, state: str) -> None:
        """Refuse what `read` could not find."""

    def check_layout(self) -> None:
        """Refuse state that other parameters than this optimizer's left."""

    @functools.cached_property
    def holds_remainders(self) -> bool:
        return remainders.holds_remainders(self.checkpoint, self.scope)


class ByParameter(SavedTensors):
    def _named(self, piece: Piece, state: str) -> tuple[Checkpoint, Any, str]:
        if id(piece.parameter) not in self.request.shardings:
            raise UsageError(
                f"the optimizer state in {self.checkpoint.folder} is stored by parameter name; "
                "pass the model's sharded_state_dict() to the optimizer's"
            )
        name = MAIN_WEIGHTS[self.format] if state == "param" else state
        prefix = f"{self.scope}{self.chain}optimizer.state.{name}."
        return self.checkpoint, self.request.shardings[id(piece.parameter)], prefix

    def read(self, piece: Piece, state: str) -> torch.Tensor:
        return reader.read_like(*self._named(piece, state), piece.span)

    def check(self, piece: Piece, state: str) -> None:
        reader.stored_like(*self._named(piece, state))


class ByPosition(SavedTensors):
    """The formats that hold the gradient buffers as they lay in memory, under keys for each model-parallel rank."""

    @functools.cached_property
    def _own_keys(self) -> str:
        index = self.request.optimizer.data_parallel_group_idx
        # Up to 0.13 a pipeline stage without experts has no chain, where later ones have one with an empty member.
        chains = (self.chain, {"": "chained_0.", "chained_0.": ""}.get(self.chain, self.chain))
        keys = [f"{self.scope}{chain}optimizer.distributed.dp_group_idx_{index}." for chain in chains]
        return next((key for key in keys if f"{key}optimizer/shard_0_1" in self.checkpoint.keys), keys[0])

    def has_object(self, name: str) -> bool:
        return f"{self._own_keys}{name}/shard_0_1" in self.checkpoint.keys

    def _extent(self, name: str) -> Extent:
        if not self.has_object(name):
            self.refuse(f"it has no {self._own_keys}{name}")
        return self.checkpoint.objects[f"{self._own_keys}{name}/shard_0_1"]

    def object(self, name: str) -> Any:
        return load_object(self._extent(name))

    def refuse(self, why: str) -> NoReturn:
        raise UnsupportedError(
            f"the optimizer state in {self.checkpoint.folder} is in the format {self.format}, which loads only with "
            f"the model, the layers, the model-parallel sizes and the buckets that it was saved with: {why}"
        )

    def _compare_sizes(self, saved: list[list[int]], here: list[list[int]]) -> None:
        if here != saved:
            self.refuse(f"its buckets hold {saved} elements, and this optimizer's {here}")


class Buckets(ByPosition):
    @functools.cached_property
    def _tensors(self) -> dict[str, StoredTensor]:
        tensors = self.checkpoint.tensors
        return {BUFFER_TYPE.sub("", key): tensors[key] for key in tensors if key.startswith(self._own_keys)}

    def _tensor(self, piece: Piece, state: str) -> StoredTensor:
        key = f"{self._own_keys}gbuf_idx_{piece.buffer}.dtype_.bucket_idx_{piece.bucket}.{state}"
        if key not in self._tensors:
            self.refuse(f"it has no {key}")
        return self._tensors[key]

    def read(self, piece: Piece, state: str) -> torch.Tensor:
        return reader.read_box(self._tensor(piece, state), (piece.start_in_bucket,), (piece.length,))

    def check(self, piece: Piece, state: str) -> None:
        self._tensor(piece, state)

    def check_layout(self) -> None:
        optimizer = self.request.optimizer
        saved = _bucket_sizes(self.object("per_bucket_numel_unpadded"))
        self._compare_sizes(saved, _bucket_sizes(optimizer.per_bucket_numel_unpadded))
        # Each parameter was saved as chunks of its own, so the index tells where they began.
        for _, together in itertools.groupby(pieces(optimizer), lambda piece: (piece.buffer, piece.bucket)):
            held = list(together)
            starts = set[int]()
            for block in self._tensor(held[0], "param").blocks.values():
                sizes = (math.prod(chunk.shape) for chunk in block.chunks)
                starts.update(itertools.accumulate(sizes, initial=block.offset[0]))
            for piece in held:
                start = piece.start_in_bucket - piece.span.start
                first, end, _ = optimizer.buffers[piece.buffer].param_index_map[piece.parameter]
                if not {start, start + end - first} <= starts:
                    name = getattr(self.request.shardings.get(id(piece.parameter)), "key", "a parameter")
                    self.refuse(f"its parameters lie in another order, so that none has the place of {name}")


class Gathered(ByPosition):
    @functools.cached_property
    def _archive(self) -> archive.Archive:
        return archive.read(self._extent("param_state"))

    @functools.cached_property
    def _buffers(self) -> list[dict[str, Any]]:
        return remainders.gathered_buffers(self._archive)

    def read(self, piece: Piece, state: str) -> torch.Tensor:
        earlier = self.request.optimizer.buffers[piece.buffer].buckets[: piece.bucket]
        start = sum(bucket.numel_unpadded for bucket in earlier) + piece.start_in_bucket
        elements = self._archive.tensor_bytes(self._buffers[piece.buffer][state])
        return reader.read_elements(elements, torch.float32, slice(start, start + piece.length))

    def check(self, piece: Piece, state: str) -> None:
        if state not in self._buffers[piece.buffer]:
            self.refuse(f"it has no {state}")

    def check_layout(self) -> None:
        here = [[sum(sizes)] for sizes in _bucket_sizes(self.request.optimizer.per_bucket_numel_unpadded)]
        self._compare_sizes([[states["numel_unpadded"]] for states in self._buffers], here)


def saved_tensors(checkpoint: Checkpoint, request: Request, kind: str, scope: str, chain: str) -> SavedTensors:
    reads = ByParameter if kind in BY_PARAMETER else Gathered if kind == GATHERED else Buckets
    return reads(checkpoint, request, kind, scope, chain)
