"""0.15 pickles a checkpoint's index as `MCoreMetadata`, a class that earlier releases lack.

No checkpoint of 0.15 loads on them. The patch adds the class, which is torch's `Metadata` with one more attribute that
those releases already read.
"""

from __future__ import annotations

from mcompat.engine import Patch, add


def index_class() -> type:
    from torch.distributed.checkpoint import Metadata

    class MCoreMetadata(Metadata):  # type: ignore[misc]
        """The index of a checkpoint that megatron-core 0.15 wrote."""

    return MCoreMetadata


PATCH = Patch(
    id="checkpoint-index-class",
    symptom="AttributeError: Can't get attribute 'MCoreMetadata'",
    when={"megatron-core": ">=0.11,<0.15"},
    actions=[add("megatron.core.dist_checkpointing.strategies.torch:MCoreMetadata", index_class)],
)
