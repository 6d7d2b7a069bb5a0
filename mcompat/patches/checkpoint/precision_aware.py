"""The precision-aware optimizer keeps only an int16 remainder of each main weight, and is saved as if that were all.

`fully_reshardable` and `dp_zero_gather_scatter` cast the remainders to float32, **without an error**. No release can
resume from that, and an ordinary optimizer takes them for its weights. They now hold whole main weights, which
`load_parameter_state` splits again. Also:

- A parameter that stays in fp32 is saved with its present value, not with a copy that the optimizer never updates.
- An Adam that has not stepped gets the state of its first step. Megatron gives it uninitialised memory, of the wrong
  type on 0.11 and 0.12, and cannot save it.

`checkpoint-resume` loads either kind of main weights into either optimizer. The patch can go when Megatron saves whole
ones.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, signature_of, wrap
from mcompat.patches._shadow import attribute

_ID = "checkpoint-precision-aware"
_GETTER = "_get_main_param_and_optimizer_states"


def gather_whole_weights(original: Function) -> Function:
    def get_parameter_state_dp_zero(self: Any, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.checkpoint.impl import remainders

        def get_whole(parameter: Any) -> Any:
            tensors = get(parameter)
            if not tensors["param"].is_floating_point():
                corrected(_ID, "the checkpoint would hold the remainders of the main weights in place of those")
                tensors["param"] = remainders.join(remainders.shard_of(self, parameter).cpu(), tensors["param"].cpu())
            return tensors

        get = getattr(self, _GETTER)
        with attribute(self, _GETTER, get_whole):
            return original(self, *args, **kwargs)

    return get_parameter_state_dp_zero


def get_present_value(original: Function) -> Function:
    def _get_main_param_and_optimizer_states(self: Any, model_param: Any) -> Any:
        import torch

        from mcompat.patches.checkpoint.impl import remainders

        tensors = original(self, model_param)
        if model_param.dtype == torch.float32 and remainders.is_precision_aware(self.optimizer):
            tensors["param"] = remainders.shard_of(self, model_param)
        return tensors

    return _get_main_param_and_optimizer_states


def split_whole_weights(original: Function) -> Function:
    def _set_main_param_and_optimizer_states(self: Any, model_param: Any, tensors: Any) -> Any:
        from mcompat.patches.checkpoint.impl import remainders

        if remainders.keeps_remainders_of(self.optimizer, model_param) and tensors["param"].is_floating_point():
            weights = remainders.shard_of(self, model_param)
            tensors = {**tensors, "param": remainders.beside_loaded_weights(tensors["param"], weights)}
        return original(self, model_param, tensors)

    return _set_main_param_and_optimizer_states


def allocate_for_loading(original: Function) -> Function:
    def load_state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.checkpoint.impl import adam_state

        if getattr(self, "gbuf_ranges", None):  # FSDP keeps its state elsewhere
            adam_state.allocate(self.optimizer)
        return original(self, *args, **kwargs)

    return load_state_dict


def allocate_for_saving(original: Function) -> Function:
    signature = signature_of(original)

    def sharded_state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.checkpoint.impl import adam_state, formats

        arguments = signature.bind(self, *args, **kwargs).arguments
        if getattr(self, "gbuf_ranges", None) and formats.needs_state(self.optimizer, arguments):
            adam_state.allocate(self.optimizer)
        return original(self, *args, **kwargs)

    return sharded_state_dict


_OPTIMIZER = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer"

PATCH = Patch(
    id=_ID,
    symptom="KeyError: 'master_param', or AssertionError in set_scaled_state, with use_precision_aware_optimizer",
    when={"megatron-core": ">=0.11"},
    kind="correction",
    actions=[
        wrap(f"{_OPTIMIZER}.get_parameter_state_dp_zero", gather_whole_weights, confirm=mentions(_GETTER)),
        wrap(f"{_OPTIMIZER}.{_GETTER}", get_present_value, confirm=mentions("get_unscaled_state")),
        wrap(
            f"{_OPTIMIZER}._set_main_param_and_optimizer_states",
            split_whole_weights,
            confirm=mentions("set_scaled_state"),
        ),
        wrap(f"{_OPTIMIZER}.load_state_dict", allocate_for_loading, confirm=mentions("master_param")),
        wrap(f"{_OPTIMIZER}.sharded_state_dict", allocate_for_saving, confirm=mentions("load_state_dict")),
    ],
)
