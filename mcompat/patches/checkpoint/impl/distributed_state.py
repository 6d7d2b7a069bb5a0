"""Fill a distributed optimizer from a checkpoint in another format than the one that it asked for."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from mcompat.distcp.optimizers import BUFFER_TYPE, BY_PARAMETER, FLATTENED, GATHERED, MAIN_WEIGHTS
from mcompat.distcp.stored import Checkpoint
from mcompat.errors import UnsupportedError, UsageError
from mcompat.patches.checkpoint.impl.common_state import load_object
from mcompat.patches.checkpoint.impl.keys import stored_key
from mcompat.patches.checkpoint.impl.reader import read_box, read_like
from mcompat.patches.checkpoint.impl.request import Request


class _Piece(NamedTuple):
    """The range of one flattened parameter that this rank optimizes."""

    parameter: torch.Tensor
    span: slice
    buffer: int
    bucket: int
    start_in_bucket: int


def _pieces(optimizer: Any) -> Iterator[_Piece]:
    for buffer, by_type in enumerate(optimizer.gbuf_ranges):
        for buckets in by_type.values():
            for bucket, ranges in enumerate(buckets):
                for parameter, where in ranges["param_map"].items():
                    span = slice(where["param"].start, where["param"].end)
                    yield _Piece(parameter, span, buffer, bucket, where["gbuf_world_in_bucket"].start)


def _bucket_sizes(per_buffer: list[dict[Any, list[int]]]) -> list[list[int]]:
    return [list(sizes) for by_type in per_buffer for sizes in by_type.values()]


@dataclass
class SavedState:
    """One saved distributed optimizer, as seen by the rank that made `request`."""

    checkpoint: Checkpoint
    request: Request
    format: str
    scope: str  # what the program put before the optimizer's keys
    chain: str  # and what a chained optimizer did

    @property
    def _own_keys(self) -> str:
        index = self.request.optimizer.data_parallel_group_idx
        return f"{self.scope}{self.chain}optimizer.distributed.dp_group_idx_{index}."

    def has_object(self, name: str) -> bool:
        return f"{self._own_keys}{name}/shard_0_1" in self.checkpoint.keys

    def object(self, name: str) -> Any:
        if not self.has_object(name):
            self._refuse_layout(f"it has no {self._own_keys}{name}")
        return load_object(self.checkpoint.objects[f"{self._own_keys}{name}/shard_0_1"])

    def _refuse_layout(self, why: str) -> None:
        raise UnsupportedError(
            f"the optimizer state in {self.checkpoint.folder} is in the format {self.format}, which loads only with "
            f"the model, the model-parallel sizes and the buckets that it was saved with: {why}"
        )

    def _sharding(self, piece: _Piece) -> Any:
        if id(piece.parameter) not in self.request.shardings:
            raise UsageError(
                f"the optimizer state in {self.checkpoint.folder} is stored by parameter name; "
                "pass the model's sharded_state_dict() to the optimizer's"
            )
        return self.request.shardings[id(piece.parameter)]

    @functools.cached_property
    def _gathered(self) -> Any:
        return self.object("param_state")

    @functools.cached_property
    def _buckets(self) -> dict[str, Any]:
        tensors = self.checkpoint.tensors
        return {BUFFER_TYPE.sub("", key): tensors[key] for key in tensors if key.startswith(self._own_keys)}

    def _read(self, piece: _Piece, state: str) -> torch.Tensor:
        length = piece.span.stop - piece.span.start
        if self.format in BY_PARAMETER:
            name = MAIN_WEIGHTS[self.format] if state == "param" else state
            prefix = f"{self.scope}{self.chain}optimizer.state.{name}."
            return read_like(self.checkpoint, self._sharding(piece), prefix).reshape(-1)[piece.span]
        if self.format == GATHERED:
            earlier = self.request.optimizer.buffers[piece.buffer].buckets[: piece.bucket]
            start = sum(bucket.numel_unpadded for bucket in earlier) + piece.start_in_bucket
            (states,) = self._gathered[piece.buffer].values()
            return states[state][start : start + length]
        key = f"{self._own_keys}gbuf_idx_{piece.buffer}.dtype_.bucket_idx_{piece.bucket}.{state}"
        if key not in self._buckets:
            self._refuse_layout(f"it has no {key}")
        return read_box(self._buckets[key], (piece.start_in_bucket,), (length,))

    def check_layout(self) -> None:
        if self.format in BY_PARAMETER:
            return
        here = _bucket_sizes(self.request.optimizer.per_bucket_numel_unpadded)
        if self.format == GATHERED:
            here = [[sum(sizes)] for sizes in here]
            buffers = [by_type for index, by_type in self._gathered.items() if isinstance(index, int)]
            saved = [[states["numel_unpadded"]] for by_type in buffers for states in by_type.values()]
        else:
            saved = _bucket_sizes(self.object("per_bucket_numel_unpadded"))
        if here != saved:
            self._refuse_layout(f"its buckets hold {saved} elements, and this optimizer's {here}")

    def _check_order(self, piece: _Piece, main: torch.Tensor) -> None:
        """A bucket does not name its parameters, but the weights do, and they are the main weights rounded."""
        sharding = self.request.shardings.get(id(piece.parameter))
        is_quantized = type(piece.parameter.data) is not torch.Tensor
        if sharding is None or is_quantized or not main.is_floating_point():
            return
        if stored_key(self.checkpoint, sharding.key):
            weights = read_like(self.checkpoint, sharding, "").reshape(-1)[piece.span]
            if not torch.equal(main.to(weights.dtype), weights):
                self._refuse_layout(f"the main weights at the place of {sharding.key} are not its saved weights")

    @torch.no_grad()
    def read(self, has_moments: bool) -> dict[int, dict[str, torch.Tensor]]:
        """`param_state` for the flattened format, which the `load_state_dict` of every release accepts."""
        optimizer, result = self.request.optimizer, {}
        for index, piece in enumerate(_pieces(optimizer)):
            tensors = optimizer._get_main_param_and_optimizer_states(piece.parameter)
            tensors.pop("step", None)
            for state, target in tensors.items():
                saved = self._read(piece, state) if has_moments or state == "param" else torch.zeros_like(target)
                if saved.is_floating_point() != target.is_floating_point():
                    raise UnsupportedError(
                        f"the optimizer state {state!r} in {self.checkpoint.folder} is {saved.dtype}, "
                        f"and this optimizer's is {target.dtype}"
                    )
                if state == "param" and self.format not in BY_PARAMETER:
                    self._check_order(piece, saved)
                target.copy_(saved)
            tensors[MAIN_WEIGHTS[FLATTENED]] = tensors.pop("param")
            result[index] = tensors
        return result
