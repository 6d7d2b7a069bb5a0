"""Small functions of other releases, under their own signatures."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch


def get_canonical_lr_for_logging(param_groups: Iterable[Mapping[str, Any]]) -> float | None:
    """The rate of the first group that no override touches. Before 0.16 a group shows that by its multiplier."""

    def is_default(group: Mapping[str, Any]) -> bool:
        return bool(group.get("default_config", group.get("lr_mult") == 1 and not group.get("is_decoupled_lr")))

    return next((group.get("lr") for group in param_groups if is_default(group)), None)


def check_config_overrides_consistency(config: Any, config_overrides: Mapping[Any, Any] | None) -> bool:
    for override in (config_overrides or {}).values():
        for name in ("overlap_param_gather_with_optimizer_step", "optimizer", "optimizer_cpu_offload"):
            if name in override and override[name] != getattr(config, name, None):
                raise ValueError(f"{name} holds for the whole optimizer, so no override may change it")
    return True


def convert_cuda_rng_state(state: Any, to_graphable: bool = False) -> Any:
    if not isinstance(state, (torch.Tensor, torch.Generator)):
        raise ValueError(f"a generator's state is a tensor or a generator, not {type(state).__name__}")
    if not to_graphable:
        return state.get_state() if isinstance(state, torch.Generator) else state
    if isinstance(state, torch.Generator):
        return state
    return torch.Generator(torch.empty(0, device="cuda").device).set_state(state)


def default_groups() -> Any:
    collection = importlib.import_module("megatron.core.process_groups_config").ProcessGroupCollection
    return collection.use_mpu_process_groups()


get_default_pg_collection = get_default_model_comm_pgs = default_groups


def router_gating_linear(inp: Any, weight: Any, *rest: Any, bias: Any = None, router_dtype: Any = None) -> Any:
    """Takes the bias before the dtype, as from 0.15, or no bias, as before."""
    for value in rest:
        bias, router_dtype = (bias, value) if isinstance(value, torch.dtype) else (value, router_dtype)
    parts = (None if part is None else part.to(router_dtype) for part in (inp, weight, bias))
    return torch.nn.functional.linear(*parts)


def convert_schedule_table_to_order(
    num_warmup_microbatches: int, num_model_chunks: int, schedule_table: Sequence[tuple[int, int]]
) -> list[int]:
    """Chunks from 1 for forward passes, negative for backward ones. After the warm-up they alternate."""
    forward = [chunk + 1 for _, chunk in schedule_table]
    backward = iter(chunk - num_model_chunks for _, chunk in schedule_table)
    steady = [step for chunk in forward[num_warmup_microbatches:] for step in (chunk, next(backward))]
    return [*forward[:num_warmup_microbatches], *steady, *backward]


def has_separate_all_gather_group() -> bool:
    """Only 0.16 and 0.17 keep such a group among the global ones."""
    return False
