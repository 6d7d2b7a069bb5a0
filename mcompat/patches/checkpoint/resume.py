"""Each release loads optimizer state only in the layout that it would have saved itself.

With this patch `dist_checkpointing.load` goes by what the checkpoint holds, on every release:

- The distributed optimizer's state loads from any of its five formats, whichever was asked for.
- Saved parameter groups are matched to the running ones by their meaning, not by position or spelling.
- The step count moves between torch's Adam and the fused ones, and a checkpoint from before the first step loads.
- An optimizer that has not stepped gets its moments even if `is_loading=True` was forgotten.
- Keys are found with or without a `chained_N.` prefix, and norms under their own or their fused name.
- A missing or truncated file is named in the error.

State that has no exact counterpart is refused by name. Only local folders are adapted. The patch stays for as long as
the formats differ.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, has_parameter, signature_of, wrap

_DEFAULT_STRICTNESS = "assume_ok_unexpected"


def load_any_layout(original: Function) -> Function:
    later_parameters = list(signature_of(original).parameters)[2:]

    def load(sharded_state_dict: Any, checkpoint_dir: Any, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.checkpoint.impl.load import load

        def megatron_load(request: Any) -> Any:
            return original(request, checkpoint_dir, *args, **kwargs)

        strict = dict(zip(later_parameters, args, strict=False), **kwargs).get("strict", _DEFAULT_STRICTNESS)
        is_strict = getattr(strict, "value", strict) == _DEFAULT_STRICTNESS
        return load(sharded_state_dict, checkpoint_dir, megatron_load, is_strict)

    return load


def hide_what_is_read_otherwise(original: Function) -> Function:
    def load_sharded_metadata(*args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.checkpoint.impl.load import left_to_megatron

        return left_to_megatron(original(*args, **kwargs))

    return load_sharded_metadata


def remember_origin(original: Function) -> Function:
    signature = signature_of(original)

    def sharded_state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.checkpoint.impl.request import Request

        if hasattr(self, "ddp_config") and not getattr(self, "gbuf_ranges", None):  # FSDP keeps its state elsewhere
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
        *(
            wrap(
                f"megatron.core.optimizer.{optimizer}.sharded_state_dict",
                remember_origin,
                needed=has_parameter("is_loading"),
            )
            for optimizer in (
                "optimizer:FP32Optimizer",
                "optimizer:Float16OptimizerWithFloat16Params",
                "distrib_optimizer:DistributedOptimizer",
            )
        ),
    ],
)
