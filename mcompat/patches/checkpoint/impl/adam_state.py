"""The state of the Adam inside a distributed optimizer: its first allocation, and its step counts.

torch's Adam keeps a count beside each parameter's moments, where the distributed optimizer expects none.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from mcompat.engine import corrected
from mcompat.patches._shadow import attribute
from mcompat.patches.checkpoint.impl import remainders


def allocate_for_torch(optimizer: Any) -> None:
    """Give torch's Adam the state that its first step would allocate."""
    if not isinstance(optimizer, (torch.optim.Adam, torch.optim.AdamW)) or optimizer.state:
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            on_device = group.get("capturable") or group.get("fused")
            optimizer.state[parameter] = {
                "step": torch.zeros((), dtype=torch.float32, device=parameter.device if on_device else "cpu"),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }


def allocate(optimizer: Any) -> None:
    """Give any Adam that has not stepped the state that its first step would allocate, and change no weight."""
    if optimizer is None or any(optimizer.state.values()) or "betas" not in optimizer.defaults:
        return
    if remainders.is_offloading(optimizer):
        for part in optimizer.sub_optimizers:
            allocate(part)
        optimizer._sync_sub_optimizers_state_to_hdo()
    elif "bias_correction" not in optimizer.defaults:
        allocate_for_torch(optimizer)
    else:
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            if hasattr(optimizer, "store_param_remainders"):
                optimizer.initialize_state(parameter, remainders.keeps_remainders_of(optimizer, parameter))
            elif hasattr(optimizer, "initialize_state"):  # TransformerEngine before 2.1
                optimizer.initialize_state(parameter)
            else:
                optimizer.state[parameter] = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}


def counting_without_parameters(optimizer: Any) -> AbstractContextManager[None]:
    """Megatron asserts that it finds a count in the state of torch's Adam."""
    if not isinstance(optimizer, (torch.optim.Adam, torch.optim.AdamW)) or optimizer.state:
        return nullcontext()
    counted = {**optimizer.state_dict(), "state": {0: {"step": torch.zeros((), device="cpu")}}}
    return attribute(optimizer, "state_dict", lambda: counted)


def separate_steps(optimizer: Any) -> None:
    """Adam adds one to each parameter's count, so a count that n parameters share grows by n in each step."""
    seen = set()
    for state in optimizer.state.values():
        if isinstance(step := state.get("step"), torch.Tensor):
            if id(step) in seen:
                corrected("checkpoint-adam-step", "all parameters would share one step count, and each add one to it")
                state["step"] = step.clone()
            seen.add(id(step))


def with_running_step(distributed: Any, parameter: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    """`tensors` with the count that `load_state_dict` has restored, in place of a stale or missing one."""
    tensors = {name: value for name, value in tensors.items() if name != "step"}
    if place := getattr(distributed, "model_param_group_index_map", {}).get(parameter):
        main = distributed.optimizer.param_groups[place[0]]["params"][place[1]]
        if "step" in (state := distributed.optimizer.state.get(main, {})):
            tensors["step"] = state["step"]
    return tensors
