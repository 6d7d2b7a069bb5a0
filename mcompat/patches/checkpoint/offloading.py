"""After a resume, the optimizer that offloads to the CPU stops counting steps on the GPU, **without an error**.

Loading puts the count in its parameter groups, which it copies to the GPU's Adam before every step, so that Adam's bias
correction stays at that step for ever. The groups now follow the count, as on 0.21. Also:

- The parts of the optimizer get the loaded state whatever the format, where some left their main weights as they were.
- The optimizer classes stay out of the saved groups, so the checkpoint opens with `weights_only` and without
  TransformerEngine.
- Up to 0.15, the flattened format saves layers of which only some are in pinned memory, where it raised.

It can go when Megatron does all this.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, not_, wrap
from mcompat.patches._shadow import attribute

_ID = "checkpoint-offloading"


def _count(part: Any) -> Any:
    counts = (group.get("step") for group in part.param_groups)
    if "bias_correction" not in part.defaults:  # torch's Adam
        counts = (state.get("step") for state in part.state.values())
    return next((int(count) for count in counts if count is not None), None)


def follow_the_count(original: Function) -> Function:
    def _sync_sub_optimizers_state_to_hdo(self: Any) -> None:
        original(self)
        count = max(filter(None, map(_count, self.sub_optimizers)), default=None)
        # Without a part on the CPU, the groups are the only place where a save finds the count.
        for group in (group for group in self.param_groups if count and ("step" in group or not self.cpu_optimizers)):
            if self.cpu_optimizers and self.gpu_optimizer is not None:
                corrected(_ID, "the GPU's part of the optimizer would stop counting steps after the resume")
            group["step"] = count

    return _sync_sub_optimizers_state_to_hdo


def hand_state_to_parts(original: Function) -> Function:
    def load(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        if hasattr(self.optimizer, "sub_optimizers"):
            self.optimizer._sync_hdo_state_to_sub_optimizers()
        return result

    return load


def supply_its_copy(original: Function) -> Function:
    def _set_main_param_and_optimizer_states(self: Any, model_param: Any, tensors: Any) -> Any:
        if hasattr(self.optimizer, "sub_optimizers") and not self.config.use_precision_aware_optimizer:
            tensors = {"master_param": tensors["param"], **tensors}
        return original(self, model_param, tensors)

    return _set_main_param_and_optimizer_states


def unpin_state(original: Function) -> Function:
    def sharded_param_state_fs_model_space(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(self.optimizer, "sub_optimizers"):
            return original(self, *args, **kwargs)
        get = self._get_main_param_and_optimizer_states

        def get_unpinned(parameter: Any) -> Any:
            return {name: value.clone() if value.is_pinned() else value for name, value in get(parameter).items()}

        with attribute(self, "_get_main_param_and_optimizer_states", get_unpinned):
            return original(self, *args, **kwargs)

    return sharded_param_state_fs_model_space


def leave_out_classes(original: Function) -> Function:
    def state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        state = original(self, *args, **kwargs)
        for group in state["optimizer"]["param_groups"] if hasattr(self.optimizer, "sub_optimizers") else ():
            group.pop("cpu_optimizer_cls", None)
            group.pop("gpu_optimizer_cls", None)
        return state

    return state_dict


_HYBRID = "megatron.core.optimizer.cpu_offloading.hybrid_optimizer:HybridDeviceOptimizer"
_OPTIMIZER = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer"
_KNOWS_IT = mentions("HybridDeviceOptimizer")

PATCH = Patch(
    id=_ID,
    symptom="With optimizer_cpu_offload, the loss drifts from the uninterrupted run's after a resume",
    when={"megatron-core": ">=0.12"},
    kind="correction",
    actions=[
        wrap(f"{_HYBRID}._sync_sub_optimizers_state_to_hdo", follow_the_count, needed=not_(mentions("step"))),
        wrap(f"{_OPTIMIZER}.load_state_dict", hand_state_to_parts, confirm=_KNOWS_IT),
        wrap(f"{_OPTIMIZER}.load_parameter_state", hand_state_to_parts, confirm=mentions("load")),
        wrap(f"{_OPTIMIZER}._set_main_param_and_optimizer_states", supply_its_copy, confirm=_KNOWS_IT),
        wrap(f"{_OPTIMIZER}.state_dict", leave_out_classes, confirm=_KNOWS_IT),
        wrap(
            f"{_OPTIMIZER}.sharded_param_state_fs_model_space",
            unpin_state,
            confirm=mentions("_get_main_param_and_optimizer_states"),
            when={"megatron-core": "<0.16"},
        ),
    ],
)
