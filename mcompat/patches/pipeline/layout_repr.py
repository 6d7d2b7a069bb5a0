"""On 0.13 to 0.15, printing a config whose `pipeline_model_parallel_layout` was given as a list raises.

The layout prints as that list, as on 0.16.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, mentions, not_, wrap
from mcompat.patches._declare import on


def as_text(original: Function) -> Function:
    def __repr__(self: Any) -> str:
        return str(original(self))

    return __repr__


PATCH = Patch(
    id="pipeline-layout-repr",
    symptom="TypeError: __repr__ returned non-string (type list)",
    when=on(">=0.13,<0.16"),
    actions=[
        wrap(
            "megatron.core.transformer.pipeline_parallel_layer_layout:PipelineParallelLayerLayout.__repr__",
            as_text,
            needed=not_(mentions("isinstance")),
        )
    ],
)
