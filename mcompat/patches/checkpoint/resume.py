"""Each release loads optimizer state only in the layout that it would have saved itself.

With this patch `dist_checkpointing.load` goes by what the checkpoint holds, on every release:

- The distributed optimizer's state loads from any of its five formats, whichever was asked for.
- Main weights load to and from the remainders that the precision-aware optimizer keeps.
- Saved parameter groups are matched to the running ones by the parameters in them, which `save` records, or else by
  their meaning. Each keeps its saved rate, where 0.19 and later raise if the optimizer was built with another.
- Buckets whose parameters lie in another order are refused, where Megatron loads them shifted **without an error**.
- An empty `_extra_state` is never needed, and FP8 scales for which the layers have no place are dropped with a warning.
- The step count moves between torch's Adam and the fused ones, and a checkpoint from before the first step loads.
- An optimizer that has not stepped gets its moments even if `is_loading=True` was forgotten, unless it is in fp32 and
  shares the checkpoint with another optimizer.
- Keys are found with or without a `chained_N.` prefix, and norms under their own or their fused name.
- A missing or truncated file is named in the error.

State that has no exact counterpart is refused by name, on every rank and before anything is loaded. Only local
folders are adapted. The patch stays for as long as the formats differ.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, has_parameter, signature_of, wrap
from mcompat.versions import matches


def _is_fsdp(optimizer: Any) -> bool:
    """That keeps its state elsewhere."""
    config = getattr(optimizer, "ddp_config", None)
    return any(getattr(config, flag, False) for flag in ("use_custom_fsdp", "use_megatron_fsdp"))


def load_any_layout(original: Function) -> Function:
    later_parameters = list(signature_of(original).parameters)[2:]

    def load(sharded_state_dict: Any, checkpoint_dir: Any, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.checkpoint.impl.load import load

        def megatron_load(request: Any) -> Any:
            return original(request, checkpoint_dir, *args, **kwargs)

        options = dict(zip(later_parameters, args, strict=False), **kwargs)
        return load(sharded_state_dict, checkpoint_dir, megatron_load, options)

    return load


def record_groups(original: Function) -> Function:
    def save(sharded_state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.checkpoint.impl import membership

        membership.record(sharded_state_dict)
        return original(sharded_state_dict, *args, **kwargs)

    return save


def keep_saved_schedules(original: Function) -> Function:
    def load_state_dict(self: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.checkpoint.impl import param_groups

        if self.optimizer is None or _is_fsdp(self):
            return original(self, state_dict, *args, **kwargs)
        if matches(">=0.19"):
            state_dict = param_groups.with_running_schedules(state_dict, self.optimizer.param_groups)
        result = original(self, state_dict, *args, **kwargs)
        param_groups.restore_schedules(self.optimizer.param_groups)
        return result

    return load_state_dict


def hide_what_is_read_otherwise(original: Function) -> Function:
    def load_sharded_metadata(*args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.checkpoint.impl.load import left_to_megatron

        return left_to_megatron(original(*args, **kwargs))

    return load_sharded_metadata


def remember_origin(original: Function) -> Function:
    signature = signature_of(original)

    def sharded_state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.checkpoint.impl.request import Request

        if self.optimizer is None or _is_fsdp(self):
            return original(self, *args, **kwargs)
        return Request(original, signature.bind(self, *args, **kwargs))

    return sharded_state_dict


_SERIALIZATION = "megatron.core.dist_checkpointing.serialization"

PATCH = Patch(
    id="checkpoint-resume",
    symptom="KeyError: 'optimizer.state.param.* from model not in state dict', or a global shape mismatch",
    when={"megatron-core": ">=0.11"},
    actions=[
        wrap(f"{_SERIALIZATION}:load", load_any_layout, needed=has_parameter("checkpoint_dir")),
        wrap(
            f"{_SERIALIZATION}:load_sharded_metadata",
            hide_what_is_read_otherwise,
            confirm=has_parameter("checkpoint_dir"),
        ),
        wrap(f"{_SERIALIZATION}:save", record_groups, confirm=has_parameter("sharded_state_dict")),
        *(
            wrap(f"megatron.core.optimizer.{optimizer}.{method}", wrapper, needed=has_parameter(parameter))
            for method, wrapper, parameter in (
                ("sharded_state_dict", remember_origin, "is_loading"),
                ("load_state_dict", keep_saved_schedules, "state_dict"),
            )
            for optimizer in (
                "optimizer:FP32Optimizer",
                "optimizer:Float16OptimizerWithFloat16Params",
                "distrib_optimizer:DistributedOptimizer",
            )
        ),
    ],
)
