"""The distributed optimizer mishandles a step count that is kept for each parameter.

torch's Adam keeps it so, and is used without TransformerEngine and apex, and for CPU offloading.

- An optimizer that has not stepped fails an assertion in `state_dict`. It now gets the zeros of its first step.
  So does one without parameters on this rank, as the experts' is on a pipeline stage that has none.
- After `load_state_dict` all parameters share one count, which then grows by their number in each step, **without an
  error**. Each now gets its own.
- Loading fails with `KeyError: 'step'`, or copies a stale count over the restored one. The restored one now stays.
- Saving treats the count as a shard of the parameter, on 0.11 and in 0.15's `dp_reshardable`. It is now saved
  with the parameter groups alone.
- Loading fp32 parameters from buckets fails on an in-place write to a leaf.

It can go when the distributed optimizer resumes with torch's Adam.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, mentions, wrap


def allocate_before_first_step(original: Function) -> Function:
    def state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.checkpoint.impl import adam_state

        adam_state.allocate_for_torch(self.optimizer)
        with adam_state.counting_without_parameters(self.optimizer):
            return original(self, *args, **kwargs)

    return state_dict


def count_for_each_parameter(original: Function) -> Function:
    def load_state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.checkpoint.impl import adam_state

        result = original(self, *args, **kwargs)
        if self.optimizer is not None:
            adam_state.separate_steps(self.optimizer)
        return result

    return load_state_dict


def keep_restored_step(original: Function) -> Function:
    def _set_main_param_and_optimizer_states(self: Any, model_param: Any, tensors: Any) -> Any:
        import torch

        from mcompat.patches.checkpoint.impl import adam_state

        with torch.no_grad():
            return original(self, model_param, adam_state.with_running_step(self, model_param, tensors))

    return _set_main_param_and_optimizer_states


def leave_out_step(original: Function) -> Function:
    def without_step(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: without_step(item) for key, item in value.items() if key != "step"}
        return [without_step(item) for item in value] if isinstance(value, list) else value

    def get_state(*args: Any, **kwargs: Any) -> Any:
        return without_step(original(*args, **kwargs))

    return get_state


_OPTIMIZER = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer"

PATCH = Patch(
    id="checkpoint-adam-step",
    symptom="KeyError: 'step', or `assert len(steps) == 1`, when the distributed optimizer is saved or loaded",
    when={"megatron-core": ">=0.11"},
    kind="correction",
    actions=[
        wrap(f"{_OPTIMIZER}.state_dict", allocate_before_first_step, confirm=mentions("step")),
        wrap(f"{_OPTIMIZER}.load_state_dict", count_for_each_parameter, confirm=mentions("step")),
        wrap(
            f"{_OPTIMIZER}._set_main_param_and_optimizer_states",
            keep_restored_step,
            confirm=mentions("set_scaled_state"),
            when={"megatron-core": "<0.21"},
        ),
        *(
            wrap(f"{_OPTIMIZER}.{method}", leave_out_step, confirm=mentions(name), when={"megatron-core": releases})
            for method, releases, name in (
                ("_get_main_param_and_optimizer_states", "<0.12", "state"),
                ("get_parameter_state_dp_reshardable", ">=0.15,<0.16", "gbuf_ranges"),
            )
        ),
    ],
)
