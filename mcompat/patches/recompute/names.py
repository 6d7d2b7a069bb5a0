"""A framework's own backward pass for activation recomputation finds what it needs in `tensor_parallel.random`.

verl 0.9 replaces `CheckpointFunction.backward` in every run, with code written for 0.12 to 0.20. In 0.21 that class
moved, and the helpers that it imported left the module with it; they are aliased. 0.11 lacks `_fork_rng` and
`_set_all_rng_states`, and keeps the generators' states under three names instead of `ctx.rng_states`; all are added.

It can go when frameworks stop replacing that method.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, alias, mentions, not_, wrap

RANDOM = "megatron.core.tensor_parallel.random"
_OLD, _NEW = {"megatron-core": "<0.12"}, {"megatron-core": ">=0.21"}
MOVED = {
    "detach_variable": "torch.utils.checkpoint",
    "gather_split_1d_tensor": "megatron.core.tensor_parallel.utils",
    "safely_set_viewless_tensor_data": "megatron.core.utils",
}


def bundle_states(original: Function) -> Function:
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = original(ctx, *args, **kwargs)
        ctx.rng_states = ctx.fwd_cpu_rng_state, ctx.fwd_cuda_rng_state, ctx.fwd_cuda_rng_state_tracker
        return outputs

    return forward


PATCH = Patch(
    id="recompute-helpers",
    symptom=f"AttributeError: module '{RANDOM}' has no attribute 'detach_variable'",
    when={"megatron-core": ">=0.11"},
    actions=[
        *(alias(f"{RANDOM}:{name}", f"{home}:{name}", when=_NEW) for name, home in MOVED.items()),
        alias(f"{RANDOM}:_fork_rng", "mcompat.patches.recompute.impl.rng_states:preserved", when=_OLD),
        alias(f"{RANDOM}:_set_all_rng_states", "mcompat.patches.recompute.impl.rng_states:restore", when=_OLD),
        wrap(f"{RANDOM}:CheckpointFunction.forward", bundle_states, needed=not_(mentions("rng_states")), when=_OLD),
    ],
)
