"""The prediction losses that a framework computes and records itself, one for each layer."""

from __future__ import annotations

import sys
from typing import Any

import torch

from mcompat.patches.mtp._targets import MODULE

_GROUPS = "mcompat_groups"  # Megatron's own report clears the two keys that frameworks read


def _tracker() -> Any:
    return sys.modules[MODULE].MTPLossLoggingHelper.tracker


def save_loss_to_tracker(
    loss: Any, layer_number: int | None, num_layers: int, reduce_group: Any = None, avg_group: Any = None
) -> None:
    if layer_number is None:
        return
    if "values" not in (tracker := _tracker()):
        tracker["values"] = torch.zeros(num_layers, device=torch.cuda.current_device())
    tracker["values"][layer_number] += loss.detach()
    tracker.update(reduce_group=reduce_group, avg_group=avg_group)
    tracker[_GROUPS] = reduce_group, avg_group


def reduce_loss_in_tracker() -> None:
    tracker, operations = _tracker(), torch.distributed.ReduceOp
    for group, operation in zip(tracker.get(_GROUPS, (None, None)), (operations.SUM, operations.AVG), strict=True):
        if group is not None:
            torch.distributed.all_reduce(tracker["values"], operation, group)


def clean_loss_in_tracker() -> None:
    if "values" in (tracker := _tracker()):
        tracker["values"].zero_()
        tracker.pop(_GROUPS, None)
        if "loss_values" not in tracker:  # or Megatron has yet to reduce its own over them
            tracker.update(reduce_group=None, avg_group=None)


def report(
    loss_scale: float, iteration: int, writer: Any, wandb_writer: Any = None, total_loss_dict: Any = None
) -> None:
    if _GROUPS not in _tracker() and "loss_values" in _tracker():
        return  # a zero would overwrite what Megatron has just logged
    reduce_loss_in_tracker()
    for number, value in enumerate(_tracker().get("values", ()), 1):
        name, loss = f"mtp_{number} loss", value * loss_scale
        if total_loss_dict is not None:
            total_loss_dict[name] = total_loss_dict.get(name, 0) + loss
        if writer is not None:
            writer.add_scalar(name, loss, iteration)
        if wandb_writer is not None:
            wandb_writer.log({name: loss}, iteration)
    clean_loss_in_tracker()
