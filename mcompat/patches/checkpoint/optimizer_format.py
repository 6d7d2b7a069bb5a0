"""No format of the distributed optimizer's state can be written by every release, and the default is one that cannot.

`fully_sharded_model_space`, the default, needs flattened shards, which 0.16 removed. `fully_reshardable` and
`dp_reshardable` start in 0.15. `fully_sharded_bucket_space` fails an assertion up to 0.14, and is gone after that.
When `sharded_state_dict` is asked for a format
that the release cannot write, the patch uses the nearest one that it can, logs that once, and corrects the format's
name in the `content_metadata` given to `save`. The replacement loads on at least the same parallel layouts. It can go
when the default works on every supported release.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, has_parameter, signature_of, wrap


def use_writable_format(original: Function) -> Function:
    signature = signature_of(original)

    def sharded_state_dict(*args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.checkpoint.impl import formats

        call = signature.bind(*args, **kwargs)
        formats.choose(call.arguments)
        return original(*call.args, **call.kwargs)

    return sharded_state_dict


def record_written_format(original: Function) -> Function:
    signature = signature_of(original)

    def save(*args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.checkpoint.impl import formats

        # Patches beneath this one accept keywords that the signature does not show.
        others = {name: kwargs.pop(name) for name in kwargs.keys() - signature.parameters.keys()}
        call = signature.bind(*args, **kwargs)
        if call.arguments.get("content_metadata"):
            call.arguments["content_metadata"] = formats.as_written(call.arguments["content_metadata"])
        return original(*call.args, **call.kwargs, **others)

    return save


PATCH = Patch(
    id="checkpoint-optimizer-format",
    symptom="CheckpointingException: ShardedTensor.flattened_range is not supported",
    when={"megatron-core": ">=0.11"},
    actions=[
        wrap(
            "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer.sharded_state_dict",
            use_writable_format,
            needed=has_parameter("sharding_type"),
        ),
        wrap(
            "megatron.core.dist_checkpointing.serialization:save",
            record_written_format,
            confirm=has_parameter("sharded_state_dict"),
        ),
    ],
)
