"""The factors that turn a release's weighting of the prediction loss into 0.21's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from mcompat.patches.mtp.impl import rolling
from mcompat.versions import matches

_DIVISOR_IS_CLAMPED = matches(">=0.17")


def _group(config: Any, given: Any) -> Any:
    from megatron.core.parallel_state import get_context_parallel_group

    return given or (get_context_parallel_group() if config.context_parallel_size > 1 else None)


def shift(tensor: Any, config: Any, group: Any, packed: Any) -> Any:
    from megatron.core.transformer.multi_token_prediction import roll_tensor

    layout = {"cp_group": _group(config, group), "packed_seq_params": packed}
    if getattr(config, "attention_cp_layout", "zigzag") != "zigzag":
        return roll_tensor(tensor, cp_layout=config.attention_cp_layout, **layout)[0]
    return (roll_tensor if _DIVISOR_IS_CLAMPED else rolling.roll_tensor)(tensor, **layout)[0]


def factors(config: Any, call: Mapping[str, Any], divides: bool) -> list[Any]:
    """One for each depth. `call` has the arguments of the release's loss, which maybe `divides` by its count."""
    group = _group(config, call.get("cp_group") or getattr(call.get("self"), "cp_group", None))
    labels, mask, allowed = call.get("labels"), call.get("loss_mask"), call.get("mtp_input_mask")
    layout = config, group, call.get("packed_seq_params")
    derives_labels = labels is None and "self" not in call and call.get("input_ids") is not None
    if not torch.is_grad_enabled() or (labels is None and not derives_labels):
        return []
    mask = torch.ones_like(call["input_ids"] if labels is None else labels) if mask is None else mask
    mask = shift(mask, *layout) if derives_labels else mask
    counts, so_far = [mask.sum()], 1
    for _ in range(config.mtp_num_layers):
        mask = shift(mask, *layout)
        if allowed is not None:
            allowed = shift(allowed.to(mask.dtype), *layout)
            so_far = so_far * allowed
        counts.append((mask * so_far).sum())
    mine = torch.stack(counts).float()
    everyone, ranks = mine.clone(), group.size() if group else 1
    if ranks > 1:
        torch.distributed.all_reduce(everyone, group=group)
    wanted = (everyone[0] if config.calculate_per_token_loss else ranks) / everyone[1:].clamp(min=1)
    divisors = mine[1:].clamp(min=1) if _DIVISOR_IS_CLAMPED else mine[1:] + (mine[1:] == 0)
    return list(wanted * divisors if divides else wanted)
