"""Up to 0.14, the shapes of flattened optimizer shards are saved in an extra attribute of torch's `Metadata`.

torch 2.9 copies that object before writing it and loses the attribute. The save reports success, and the checkpoint
cannot be loaded. The patch makes the attribute survive a copy, and the file still holds a plain `Metadata`.
`checkpoint-resume` loads the checkpoints that have already lost it.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from mcompat.engine import Function, Patch, has_parameter, wrap


def _proof_against_copying(metadata: Any) -> Any:
    plain = type(metadata)
    names = {field.name for field in dataclasses.fields(plain)}

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        return plain, (self.state_dict_metadata,), vars(self)

    extra = [(name, Any, None) for name in vars(metadata) if name not in names]
    kind = dataclasses.make_dataclass(plain.__name__, extra, bases=(plain,), namespace={"__reduce_ex__": __reduce_ex__})
    return kind(**vars(metadata))


def keep_shape_records(original: Function) -> Function:
    def finish(self: Any, metadata: Any, results: Any) -> Any:
        if any(getattr(metadata, "mcore_data", {}).values()):
            metadata = _proof_against_copying(metadata)
        return original(self, metadata, results)

    return finish


PATCH = Patch(
    id="checkpoint-shape-records",
    symptom="AttributeError: 'Metadata' object has no attribute 'mcore_data'",
    when={"megatron-core": ">=0.11,<0.15"},
    actions=[
        wrap(
            "megatron.core.dist_checkpointing.strategies.filesystem_async:FileSystemWriterAsync.finish",
            keep_shape_records,
            needed=has_parameter("metadata"),
        )
    ],
)
