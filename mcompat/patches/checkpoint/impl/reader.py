"""Read any part of a stored tensor, however it was cut or flattened when it was saved, and no more than that part."""

from __future__ import annotations

import dataclasses
import io
import math
import pickle
from collections.abc import Iterator
from typing import Any

import torch

from mcompat.distcp import archive
from mcompat.distcp.archive import Extent, strides_of
from mcompat.distcp.stored import Checkpoint
from mcompat.distcp.tensors import Block, Chunk, Shape, StoredTensor
from mcompat.errors import UnsupportedError, UsageError
from mcompat.patches.checkpoint.impl.keys import stored_key


def read_elements(elements: Extent, dtype: torch.dtype, span: slice) -> torch.Tensor:
    result = torch.empty(span.stop - span.start, dtype=dtype, device="cpu")
    wanted = Extent(elements.path, elements.offset + span.start * dtype.itemsize, result.nbytes)
    wanted.read_into(result.view(torch.uint8).numpy().data)
    return result


def _read_chunk(chunk: Chunk, dtype: torch.dtype, span: slice) -> torch.Tensor:
    saved = archive.read(chunk.extent)
    try:
        elements = saved.tensor_bytes(saved.value)
    except UnsupportedError:  # it has strides of its own, or a type that torch saves in another way
        try:
            return torch.load(io.BytesIO(chunk.extent.read()), map_location="cpu", weights_only=True).reshape(-1)[span]
        except (RuntimeError, pickle.UnpicklingError) as error:
            raise UsageError(f"{chunk.extent} is damaged: {error}") from error
    if elements.length != math.prod(chunk.shape) * dtype.itemsize:
        raise UsageError(f"{chunk.extent} is not the tensor that the index describes")
    return read_elements(elements, dtype, span)


def _read_block(block: Block, dtype: torch.dtype, box: list[slice]) -> torch.Tensor:
    """`block[box]`, reading from its first element to its last."""
    strides = strides_of(block.shape)
    first = sum(axis.start * stride for axis, stride in zip(box, strides, strict=True))
    end = sum((axis.stop - 1) * stride for axis, stride in zip(box, strides, strict=True)) + 1
    parts, stop = [], 0
    for chunk in block.chunks:
        start, stop = stop, stop + math.prod(chunk.shape)
        if start < end and first < stop:
            parts.append(_read_chunk(chunk, dtype, slice(max(first, start) - start, min(end, stop) - start)))
    return _joined(parts).as_strided([axis.stop - axis.start for axis in box], strides)


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def read_box(tensor: StoredTensor, offset: Shape, shape: Shape) -> torch.Tensor:
    """A box of a stored tensor. Whatever lies beyond the tensor's end, as a vocabulary's padding may, is zero."""
    result = torch.zeros(shape, dtype=getattr(torch, tensor.dtype), device="cpu")
    unread = math.prod(max(min(o + n, end) - o, 0) for o, n, end in zip(offset, shape, tensor.shape, strict=True))
    for block in tensor.blocks_near(offset, shape):
        axes = zip(offset, shape, block.offset, block.shape, strict=True)
        overlap = [(max(o, theirs), min(o + n, theirs + size)) for o, n, theirs, size in axes]
        if all(start < stop for start, stop in overlap):
            source, target = (
                [slice(start - zero, stop - zero) for (start, stop), zero in zip(overlap, origin, strict=True)]
                for origin in (block.offset, offset)
            )
            result[tuple(target)] = _read_block(block, result.dtype, source)
            unread -= math.prod(stop - start for start, stop in overlap)
    if unread:
        raise UsageError(f"the checkpoint holds only a part of {tensor.key}")
    return result


def _boxes(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """The offsets and shapes of the boxes that make up a range of a flattened tensor, in order."""
    strides = strides_of(shape)
    while start < stop:
        offset = tuple(start // stride % size for stride, size in zip(strides, shape, strict=True))
        axis = next(axis for axis, stride in enumerate(strides) if start % stride == 0 and start + stride <= stop)
        count = min(shape[axis] - offset[axis], (stop - start) // strides[axis])
        yield offset, (1,) * axis + (count, *shape[axis + 1 :])
        start += count * strides[axis]


def _stored(checkpoint: Checkpoint, shard: Any) -> StoredTensor:
    key, wanted = stored_key(checkpoint, shard.key), tuple(shard.global_shape)
    if key is None:
        raise UsageError(f"{checkpoint.folder} has no {shard.key}")
    tensor = checkpoint.tensors[key]
    if tensor.unflattened_shape is None and len(tensor.stored_shape) == len(wanted) + 1:
        # Flattened, with neither a shape record nor the weights beside it.
        tensor = dataclasses.replace(tensor, unflattened_shape=wanted)
    if len(tensor.shape) != len(wanted) or (tensor.shape != wanted and not shard.allow_shape_mismatch):
        raise UsageError(f"{tensor.key} has the shape {tensor.shape} in the checkpoint and {wanted} in the model")
    return tensor


def _read_shard(checkpoint: Checkpoint, shard: Any, start: int, stop: int) -> Iterator[torch.Tensor]:
    tensor, shape = _stored(checkpoint, shard), (1,) * shard.prepend_axis_num + tuple(shard.local_shape)
    for offset, size in _boxes(shape, max(start, 0), min(stop, math.prod(shape))) if shape else [((), ())]:
        yield read_box(tensor, tuple(map(sum, zip(shard.global_offset, offset, strict=True))), size).view(-1)


def _built(parameter: Any, prefix: str) -> Any:
    """How the model cuts a parameter into shards, as Megatron's nest of them. Their memory is never touched."""
    if not hasattr(parameter, "build_fn"):
        return dataclasses.replace(parameter, key=prefix + parameter.key)
    blank = torch.empty(parameter.data.shape, device="cpu")
    return parameter.build_fn(prefix + parameter.key, blank, parameter.replica_id, None)


def shards_of(parameter: Any, prefix: str = "") -> list[Any]:
    from megatron.core.dist_checkpointing.dict_utils import nested_values

    return [shard for shard in nested_values([_built(parameter, prefix)]) if hasattr(shard, "global_offset")]


def stored_like(checkpoint: Checkpoint, parameter: Any, prefix: str) -> list[StoredTensor]:
    """What `read_like` would read from. It raises what that would, and reads nothing."""
    return [_stored(checkpoint, shard) for shard in shards_of(parameter, prefix)]


def read_like(checkpoint: Checkpoint, parameter: Any, prefix: str, span: slice) -> torch.Tensor:
    """A range of this rank's part of the tensor `prefix + parameter.key`, sharded as the model shards `parameter`."""
    from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace

    shards, parts, start = shards_of(parameter, prefix), list[torch.Tensor](), 0
    for shard in shards:
        is_in_place = shard.data.is_contiguous() and shard.data.storage_offset() == start
        if hasattr(parameter, "build_fn") and not (is_in_place and shard.data._base is shards[0].data._base):
            break
        parts += _read_shard(checkpoint, shard, span.start - start, span.stop - start)
        start += shard.data.numel()
    else:
        if start == parameter.data.numel():
            return _joined(parts)

    def read(shard: Any) -> Any:
        if not hasattr(shard, "global_offset"):
            return shard.unwrap()
        return _joined(list(_read_shard(checkpoint, shard, 0, shard.data.numel()))).view(shard.local_shape)

    # The shards are not consecutive ranges, so only the model can put them together.
    merged: torch.Tensor = parameter.merge_fn(dict_list_map_outplace(read, _built(parameter, prefix)))
    return merged.reshape(-1)[span]
