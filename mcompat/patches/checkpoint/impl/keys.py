"""Find what a model asks for under the name that the saving release, or its layer spec, gave it."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import torch

from mcompat.distcp.optimizers import OPTIMIZER_KEY
from mcompat.distcp.stored import Checkpoint
from mcompat.errors import UsageError

# A norm as a module of its own, and the same norm fused into the linear layer after it.
_NORMS = (
    (".input_layernorm.", ".self_attention.linear_qkv.layer_norm_"),
    (".pre_mlp_layernorm.", ".mlp.linear_fc1.layer_norm_"),
    (".self_attention.q_layernorm.", ".self_attention.linear_q_up_proj.layer_norm_"),
    (".self_attention.kv_layernorm.", ".self_attention.linear_kv_up_proj.layer_norm_"),
)
RERUN_STATE = "rerun_state_machine"
_CHAINS = ("", "chained_0.", "chained_1.", "chained_2.")


def spellings(key: str) -> Iterator[str]:
    names = [key, *(key.replace(a, b) for pair in _NORMS for a, b in (pair, pair[::-1]) if a in key)]
    for name in names:
        if (match := OPTIMIZER_KEY.fullmatch(name)) and match["rest"].startswith("state."):
            yield from (f"{match['scope']}{chain}optimizer.{match['rest']}" for chain in _CHAINS)
        else:
            yield name


def stored_key(checkpoint: Checkpoint, key: str) -> str | None:
    """The checkpoint's name for `key`, or None if it has none."""
    if key in checkpoint.keys:
        return key
    found = [name for name in spellings(key) if name in checkpoint.keys]
    if len(found) > 1:
        raise UsageError(f"{checkpoint.folder} has no {key}, and it could be any of {', '.join(found)}")
    return found[0] if found else None


def _as_stored_generators(checkpoint: Checkpoint, entry: Any) -> Any:
    """Megatron-LM saves its generators by pipeline and tensor rank, and from 0.20 by data-parallel rank too."""
    shape, offset = tuple(entry.global_shape), tuple(entry.global_offset)
    shared = dataclasses.replace(entry, global_shape=shape[:2], global_offset=offset[:2])
    if len(shape) == 3 and shared.unique_key in checkpoint.keys:
        return dataclasses.replace(shared, replica_id=offset[2])
    if len(shape) == 2 and isinstance(entry.replica_id, int):
        start = dataclasses.replace(entry, global_shape=(*shape, ""), global_offset=(*offset, 0)).unique_key
        for ranks in (int(key.removeprefix(start)) for key in checkpoint.keys if key.startswith(start)):
            replica, rank = divmod(entry.replica_id, ranks)
            return dataclasses.replace(
                entry, global_shape=(*shape, ranks), global_offset=(*offset, rank), replica_id=replica
            )
    return entry


def has_other_rerun_state(checkpoint: Checkpoint, request: Any) -> bool:
    """Megatron-LM's notes for repeating a faulty step have three layouts. They hold nothing that training needs."""
    from megatron.core.dist_checkpointing import load_common_state_dict, mapping

    asked = request.get(RERUN_STATE) if isinstance(request, dict) else None
    if isinstance(asked, mapping.ShardedObject) and RERUN_STATE in load_common_state_dict(str(checkpoint.folder)):
        return True  # 0.11 asks for one object, under the key that 0.12 and 0.13 give a part
    return asked is not None and any(mismatches(checkpoint, [asked]))


def with_stored_keys(checkpoint: Checkpoint, request: Any) -> Any:
    """A copy of a sharded state dictionary that uses the checkpoint's names."""
    from megatron.core.dist_checkpointing import mapping
    from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace

    def rename(value: Any) -> Any:
        if isinstance(value, mapping.ShardedTensorFactory):
            build = value.build_fn
            return dataclasses.replace(value, build_fn=lambda *args: dict_list_map_outplace(rename, build(*args)))
        if isinstance(value, mapping.ShardedTensor) and (key := stored_key(checkpoint, value.key)) and key != value.key:
            logging.getLogger("mcompat").debug("loading %s from %s", value.key, key)
            return dataclasses.replace(value, key=key)
        if isinstance(value, mapping.ShardedObject) and value.key.endswith("rng_state"):
            return value if value.unique_key in checkpoint.keys else _as_stored_generators(checkpoint, value)
        return value

    return dict_list_map_outplace(rename, request)


def mismatches(checkpoint: Checkpoint, request: Any) -> Iterator[str]:
    """What Megatron would find missing or misshapen on this rank alone, once the others have loaded their part."""
    from megatron.core.dist_checkpointing import mapping
    from megatron.core.dist_checkpointing.dict_utils import nested_values

    for entry in nested_values(request):
        if isinstance(entry, mapping.ShardedTensorFactory):
            is_tensor = isinstance(entry.data, torch.Tensor)  # and it may be a quantized one, which cannot be cut
            blank = torch.empty(entry.data.shape, dtype=entry.data.dtype, device="cpu") if is_tensor else entry.data
            yield from mismatches(
                checkpoint, [entry.build_fn(entry.key, blank, entry.replica_id, entry.flattened_range)]
            )
        elif isinstance(entry, mapping.ShardedObject) and entry.unique_key not in checkpoint.keys:
            yield f"Missing key in checkpoint state_dict: {entry.unique_key}"
        elif isinstance(entry, mapping.ShardedTensor) and entry.key not in checkpoint.tensors:
            yield f"{entry.key} from model not in state dict"
        elif isinstance(entry, mapping.ShardedTensor) and not (entry.allow_shape_mismatch or entry.flattened_range):
            saved, wanted = tuple(checkpoint.tensors[entry.key].stored_shape), tuple(entry.global_shape)
            if saved != wanted:
                yield f"Global shape mismatch for loaded ({saved}) and expected ({wanted}) tensor for key {entry.key}"
