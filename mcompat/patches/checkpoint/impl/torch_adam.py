"""torch's Adam keeps a step count beside each parameter's moments. The distributed optimizer expects none."""

from __future__ import annotations

from typing import Any

import torch

from mcompat.engine import corrected


def allocate_state(optimizer: Any) -> None:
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
