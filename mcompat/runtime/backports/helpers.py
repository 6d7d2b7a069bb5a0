"""Small functions of `megatron.core.utils` and its neighbours."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterable
from typing import Any

import torch

from mcompat.engine import refuse
from mcompat.errors import UsageError
from mcompat.runtime.pipeline.position import parallel_state


def _wrapper_classes() -> tuple[type, ...]:
    from megatron.core import distributed
    from megatron.core.transformer.module import Float16Module

    # The common base of DDP and of each FSDP wrapper that the release has.
    return distributed.data_parallel_base._BaseDataParallel, Float16Module


def unwrap_model(model: Any, module_instances: Any = None) -> Any:
    """The module inside the data-parallel and half-precision wrappers; for a list, a list of them."""
    wrappers: Any = _wrapper_classes() if module_instances is None else module_instances

    def inside(module: Any) -> Any:
        return inside(module.module) if isinstance(module, wrappers) else module

    return list(map(inside, model)) if isinstance(model, list) else inside(model)


def get_tensor_model_parallel_group_if_none(
    tp_group: Any, is_expert: bool = False, check_initialized: bool = True
) -> Any:
    """`tp_group`, or else the default tensor-parallel group. None until the groups exist."""
    state = parallel_state()
    if not torch.distributed.is_initialized():
        return None
    if tp_group is not None or not state.is_initialized():
        return tp_group
    default = state.get_expert_tensor_parallel_group if is_expert else state.get_tensor_model_parallel_group
    return default(check_initialized=check_initialized)


def _is_live(group: Any) -> bool:
    return group is not None and torch.distributed.is_initialized()


def get_pg_rank(group: Any = None) -> int:
    """This process's rank in `group`. No group means a group of one, not the world."""
    return int(group.rank()) if _is_live(group) else 0


def get_pg_size(group: Any = None) -> int:
    """The size of `group`. No group means a group of one, not the world."""
    return int(group.size()) if _is_live(group) else 1


def get_pg_src_rank(group: Any = None) -> int:
    """The global rank of the group's first member."""
    return torch.distributed.get_global_rank(group, 0) if _is_live(group) else 0


def deprecate_inference_params(inference_context: Any, inference_params: Any) -> Any:
    """Whichever of the two names was given; the newer one wins."""
    return inference_params if inference_context is None else inference_context


class WrappedTensor:
    """Hands a tensor to a callee without the caller keeping it alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor: torch.Tensor | None = tensor

    def unwrap(self) -> torch.Tensor:
        tensor, self._tensor = self._tensor, None
        if tensor is None:
            raise RuntimeError("this WrappedTensor was unwrapped before")
        return tensor


def set_experimental_flag(flag: bool) -> None:
    vars(importlib.import_module("megatron.core.config"))["ENABLE_EXPERIMENTAL"] = flag


def is_experimental_enabled() -> bool:
    return bool(importlib.import_module("megatron.core.config").ENABLE_EXPERIMENTAL)


ENABLE_EXPERIMENTAL = False


def correct_amax_history_if_needed(model: Iterable[torch.nn.Module]) -> None:
    """Only FP8 parameters on TransformerEngine 1.x have a history that needs correcting."""
    from megatron.core.utils import is_float8tensor, is_te_min_version

    has_fp8 = any(is_float8tensor(parameter) for chunk in model for parameter in chunk.parameters())
    if has_fp8 and not is_te_min_version("2.0"):
        refuse("correct_amax_history_if_needed() for FP8 parameters on TransformerEngine 1.x", since="0.12")


def get_fp8_context(config: Any, layer_no: int = -1, is_init: bool = False) -> Any:
    """An empty context, which is what every release returns when FP8 is off."""
    if config.fp8:
        refuse(f"get_fp8_context() with fp8={config.fp8!r}", since="0.12")
    return contextlib.nullcontext()


def open_file(*args: Any, **kwargs: Any) -> Any:
    """`open`, or the multi-storage client's if the release has one and it is turned on."""
    client = getattr(importlib.import_module("megatron.core.msc_utils"), "MultiStorageClientFeature", None)
    opener = client.import_package().open if client is not None and client.is_enabled() else open
    return opener(*args, **kwargs)


def apply_module(m: torch.nn.Module, *, check_subclass: bool = True) -> Any:
    """The module itself: upstream's function exists to give its call a static type."""
    if check_subclass and not isinstance(m, torch.nn.Module):
        raise TypeError(f"apply_module() needs a torch.nn.Module, not {type(m).__name__}")
    return m


def _is_interleaved(vp_stage: int | None, vp_size: int | None) -> bool:
    if (vp_size or 1) > 1:
        return True
    if vp_stage:
        raise UsageError(f"vp_stage={vp_stage} needs virtual pipeline stages, but vp_size is {vp_size}")
    return False


def is_vp_first_stage(vp_stage: int | None, vp_size: int | None) -> bool:
    return not _is_interleaved(vp_stage, vp_size) or vp_stage == 0


def is_vp_last_stage(vp_stage: int | None, vp_size: int | None) -> bool:
    return not _is_interleaved(vp_stage, vp_size) or vp_stage == (vp_size or 1) - 1


def is_pp_first_stage(pp_group: Any) -> bool:
    return get_pg_rank(pp_group) == 0


def is_pp_last_stage(pp_group: Any) -> bool:
    return get_pg_rank(pp_group) + 1 == get_pg_size(pp_group)


def get_schedule_table(
    num_microbatches: int, num_model_chunks: int, microbatch_group_size_per_vp_stage: int
) -> list[tuple[int, int]]:
    """(microbatch, chunk) pairs in the order of the interleaved schedule: by group, then chunk, then microbatch."""
    pairs = [(microbatch, chunk) for chunk in range(num_model_chunks) for microbatch in range(num_microbatches)]
    return sorted(pairs, key=lambda pair: pair[0] // microbatch_group_size_per_vp_stage)
