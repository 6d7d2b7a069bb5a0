"""Read any part of a stored tensor, however it was cut or flattened when it was saved."""

from __future__ import annotations

import dataclasses
import io
import math
import pickle
from typing import Any

import torch

from mcompat.distcp.archive import strides_of
from mcompat.distcp.stored import Checkpoint
from mcompat.distcp.tensors import Block, Shape, StoredTensor
from mcompat.errors import UsageError
from mcompat.patches.checkpoint.impl.keys import stored_key


def _read_block(block: Block, dtype: torch.dtype, box: list[slice]) -> torch.Tensor:
    """`block[box]`, reading only the chunks that reach into it."""
    strides = strides_of(block.shape)
    first = sum(axis.start * stride for axis, stride in zip(box, strides, strict=True))
    last = sum((axis.stop - 1) * stride for axis, stride in zip(box, strides, strict=True))
    elements, stop = torch.empty(math.prod(block.shape), dtype=dtype, device="cpu"), 0
    for chunk in block.chunks:
        start, stop = stop, stop + math.prod(chunk.shape)
        if start <= last and first < stop:
            try:
                saved = torch.load(io.BytesIO(chunk.extent.read()), map_location="cpu", weights_only=True)
                elements[start:stop] = saved.reshape(stop - start)
            except (RuntimeError, pickle.UnpicklingError) as error:
                raise UsageError(f"{chunk.extent} is damaged: {error}") from error
    return elements.view(block.shape)[tuple(box)]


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


def _read_shard(tensor: StoredTensor, shard: Any) -> torch.Tensor:
    wanted = tuple(shard.global_shape)
    if tensor.unflattened_shape is None and len(tensor.stored_shape) == len(wanted) + 1:
        # Flattened, with neither a shape record nor the weights beside it.
        tensor = dataclasses.replace(tensor, unflattened_shape=wanted)
    if len(tensor.shape) != len(wanted) or (tensor.shape != wanted and not shard.allow_shape_mismatch):
        raise UsageError(f"{tensor.key} has the shape {tensor.shape} in the checkpoint and {wanted} in the model")
    shape = (1,) * shard.prepend_axis_num + tuple(shard.local_shape)
    return read_box(tensor, tuple(shard.global_offset), shape).view(shard.local_shape)


def read_like(checkpoint: Checkpoint, parameter: Any, prefix: str) -> torch.Tensor:
    """This rank's part of the tensor `prefix + parameter.key`, sharded as the model shards `parameter`."""
    from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace
    from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedTensorFactory

    def read(shard: Any, prefix: str = "") -> Any:
        if isinstance(shard, LocalNonpersistentObject):
            return shard.unwrap()
        key = stored_key(checkpoint, prefix + shard.key)
        if key is None:
            raise UsageError(f"{checkpoint.folder} has no {prefix + shard.key}")
        return _read_shard(checkpoint.tensors[key], shard)

    if not isinstance(parameter, ShardedTensorFactory):
        return read(parameter, prefix)
    blank = torch.empty(parameter.data.shape, device="cpu")
    parts = parameter.build_fn(prefix + parameter.key, blank, parameter.replica_id, None)
    return parameter.merge_fn(dict_list_map_outplace(read, parts))
