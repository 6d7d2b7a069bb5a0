"""0.11 to 0.15 call `numpy.product`, which numpy 2 removed.

Saving or loading the distributed optimizer's flattened shards fails, and so does every fully parallel save or load.
The three modules concerned get a view of numpy in which `product` is `prod`, as it was in numpy 1. numpy itself is not
changed.
"""

from __future__ import annotations

from mcompat.engine import Patch, replace
from mcompat.engine.overlay import Overlay

PATCH = Patch(
    id="checkpoint-numpy-product",
    symptom="AttributeError: module 'numpy' has no attribute 'product'",
    when={"megatron-core": ">=0.11,<0.16"},
    actions=[
        replace(
            f"megatron.core.dist_checkpointing.{module}:np",
            lambda numpy: Overlay(numpy, product=numpy.prod),
            needed=lambda numpy: not hasattr(numpy, "product"),
        )
        for module in ("mapping", "validation", "exchange_utils")
    ],
)
