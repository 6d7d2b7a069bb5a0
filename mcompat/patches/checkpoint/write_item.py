"""0.11 and 0.12 write each shard with torch's private `_write_item`, which has since gained two parameters.

torch 2.7 put `transforms` first, which 0.12 passes and 0.11 does not. torch 2.8 added `serialization_format`, which
neither passes. The patch supplies no transforms and the `torch.save` format, so the files are those that the torch of
their time wrote.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, has_parameter, signature_of, wrap


def supply_new_arguments(original: Function) -> Function:
    takes_format = "serialization_format" in signature_of(original).parameters

    def _write_item(*args: Any, **kwargs: Any) -> Any:
        from torch.distributed.checkpoint import filesystem

        if not isinstance(args[0], filesystem._StorageWriterTransforms):
            args = (filesystem._StorageWriterTransforms(), *args)
        if takes_format and len(args) < 6:
            kwargs.setdefault("serialization_format", filesystem.SerializationFormat.TORCH_SAVE)
        return original(*args, **kwargs)

    return _write_item


PATCH = Patch(
    id="checkpoint-write-item",
    symptom="RuntimeError: Worker failure: _write_item() missing 1 required positional argument",
    when={"megatron-core": ">=0.11,<0.13"},
    actions=[
        wrap(
            "megatron.core.dist_checkpointing.strategies.filesystem_async:_write_item",
            supply_new_arguments,
            needed=has_parameter("transforms"),
        )
    ],
)
