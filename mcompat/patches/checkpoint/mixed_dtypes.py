"""Before 0.20 the distributed optimizer cannot save or load a 16-bit model that keeps some parameters in fp32.

It puts the fp32 parameters first in each group, but looks their state up by the order that they had before, and so
finds another parameter's. The patch renumbers the lookup table. Training does not use that table. 0.20 has the fix.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, mentions, not_, wrap


def number_fp32_first(original: Function) -> Function:
    def _build_optimizer_group_ranges(*args: Any, **kwargs: Any) -> Any:
        import torch

        places, groups = original(*args, **kwargs)
        for index, group in enumerate(groups):
            ordered = sorted(group["params"], key=lambda parameter: parameter.dtype != torch.float32)
            places.update({parameter: (index, position) for position, parameter in enumerate(ordered)})
        return places, groups

    return _build_optimizer_group_ranges


PATCH = Patch(
    id="checkpoint-mixed-dtypes",
    symptom="A shape mismatch when saving the distributed optimizer of a bf16 model with an fp32 parameter",
    when={"megatron-core": ">=0.11,<0.20"},
    actions=[
        wrap(
            "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer._build_optimizer_group_ranges",
            number_fp32_first,
            needed=not_(mentions("float32")),
        )
    ],
)
