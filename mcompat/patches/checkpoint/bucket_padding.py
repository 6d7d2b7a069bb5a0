"""On 0.15 to 0.19, `fully_reshardable` saves the wrong optimizer state when there are several buckets, **without an
error**.

Megatron gathers the state without the padding that ends each bucket, then cuts it at offsets that count the padding, so
every parameter after the first padded bucket gets its neighbours' values. `overlap_grad_reduce` makes several buckets.
The patch puts the padding back before the cut. It cannot repair a checkpoint that was saved without it. 0.20 has the
fix.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, not_, wrap


def _restore_padding(buffer: Any, states: dict[str, Any]) -> None:
    sizes = [(bucket.numel_unpadded, bucket.grad_data.numel()) for bucket in buffer.buckets]
    if all(used == padded for used, padded in sizes[:-1]):
        return
    corrected(PATCH.id, "parameters after the first bucket would be paired with the optimizer state of others")
    for name, gathered in states.items():
        if name != "numel_unpadded":
            states[name] = gathered.new_zeros(sum(padded for _, padded in sizes))
            buckets = states[name].split([padded for _, padded in sizes])
            for bucket, values in zip(buckets, gathered.split([used for used, _ in sizes]), strict=True):
                bucket[: len(values)] = values


def cut_padded_state(original: Function) -> Function:
    def sharded_param_state_fully_reshardable(self: Any, *args: Any, **kwargs: Any) -> Any:
        gather = self.get_parameter_state_dp_zero

        def gather_with_padding(*args: Any, **kwargs: Any) -> Any:
            state = gather(*args, **kwargs)
            for index, buffer in enumerate(self.buffers if state else ()):
                for states in state[index].values():
                    _restore_padding(buffer, states)
            return state

        # For this call alone: the other formats want the state as it is.
        self.get_parameter_state_dp_zero = gather_with_padding
        try:
            return original(self, *args, **kwargs)
        finally:
            del self.get_parameter_state_dp_zero

    return sharded_param_state_fully_reshardable


PATCH = Patch(
    id="checkpoint-bucket-padding",
    symptom="The loss jumps after resuming from fully_reshardable optimizer state",
    when={"megatron-core": ">=0.15,<0.20"},
    kind="correction",
    actions=[
        wrap(
            "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer.sharded_param_state_fully_reshardable",
            cut_padded_state,
            needed=not_(mentions("buckets")),
        )
    ],
)
