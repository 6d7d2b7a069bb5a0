"""To 0.17, `perform_initialization=False` also leaves out the marks that say a weight is split over the ranks.

Bridges build models that way. The gradient norm then counts the first tensor-parallel rank's part alone, so clipping
comes too late. The embedding and the local linear layers are marked, as on 0.18; code that initialises or marks such a
weight later still can. The patch can go when 0.18 is the oldest release.
"""

from __future__ import annotations

import functools
from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, wrap
from mcompat.patches.attention._shared import Argument

ID = "uninitialized-split-marks"
LAYERS = "megatron.core.tensor_parallel.layers"
_AXES = {"VocabParallelEmbedding": 0, "ColumnParallelLinear": 0, "RowParallelLinear": 1}
_OURS = "mcompat_marked"


def mark_weight(axis: int, original: Function) -> Function:
    stride, configuration = Argument(original, "stride"), Argument(original, "config")

    def __init__(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        weight, config = args[0].weight, configuration.get(args, kwargs)
        if weight is None or config.perform_initialization or hasattr(weight, "tensor_model_parallel"):
            return
        marks = {
            "tensor_model_parallel": True,
            "partition_dim": axis,
            "partition_stride": stride.get(args, kwargs) or 1,
        }
        vars(weight).update(marks, **{_OURS: tuple(marks)})
        if config.tensor_model_parallel_size > 1:
            corrected(ID, "the gradient norm would count only the first tensor-parallel rank's weights")

    return __init__


def give_way(original: Function) -> Function:
    def set_tensor_model_parallel_attributes(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        for name in vars(tensor).pop(_OURS, ()):
            vars(tensor).pop(name, None)
        return original(tensor, *args, **kwargs)

    return set_tensor_model_parallel_attributes


PATCH = Patch(
    id=ID,
    symptom="With perform_initialization=False, the gradient norm falls as the tensor-parallel size grows",
    when={"megatron-core": ">=0.11,<0.18"},
    kind="correction",
    actions=[
        *(
            wrap(
                f"{LAYERS}:{name}.__init__",
                functools.partial(mark_weight, axis),
                needed=mentions("perform_initialization"),
            )
            for name, axis in _AXES.items()
        ),
        wrap(f"{LAYERS}:set_tensor_model_parallel_attributes", give_way, confirm=mentions("hasattr")),
    ],
)
