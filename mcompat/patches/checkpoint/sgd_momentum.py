"""SGD cannot ask for its momentum before its first step, so it cannot resume.

With `is_loading=True` the request fails. Without it, loading fails from 0.12, and 0.11 passes over the saved momentum
**without an error**. The patch allocates it as zeros, from which the first step is the same as from none.

It can go when Megatron gives SGD an `init_state_fn`.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, has_parameter, wrap


def allocate_momentum(optimizer: Any, config: Any = None) -> None:
    import torch

    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if optimizer.state[parameter].get("momentum_buffer") is None:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def supply_allocation(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        # Dampening would apply to a first step that starts from zeros, and Megatron never asks for it.
        if self.init_state_fn is None and getattr(self.optimizer, "defaults", {}).get("dampening") == 0:
            self.init_state_fn = allocate_momentum

    return __init__


PATCH = Patch(
    id="checkpoint-sgd-momentum",
    symptom="TypeError: 'NoneType' object is not callable, in sharded_state_dict(is_loading=True)",
    when={"megatron-core": ">=0.11"},
    kind="correction",
    actions=[
        wrap(
            "megatron.core.optimizer.optimizer:MegatronOptimizer.__init__",
            supply_allocation,
            needed=has_parameter("init_state_fn"),
        )
    ],
)
