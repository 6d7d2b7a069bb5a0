"""On 0.15 to 0.20, the gradient norm counts the learnable `softmax_offset` of the first tensor-parallel rank alone.

Each rank has its own heads' offsets. They are marked as split, as on 0.21. The patch can go when that is the oldest
release.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, wrap

ID = "attention-sink-norm"


def mark_offsets(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        offsets = getattr(self.core_attention, "softmax_offset", None)
        is_split = getattr(offsets, "requires_grad", False) and self.config.tensor_model_parallel_size > 1
        if is_split and not getattr(offsets, "tensor_model_parallel", False):
            corrected(ID, "the gradient norm would count the first tensor-parallel rank's softmax_offset alone")
            vars(offsets).update(tensor_model_parallel=True, partition_dim=0, partition_stride=1)

    return __init__


PATCH = Patch(
    id=ID,
    symptom="With softmax_type='learnable', the gradient norm changes with the tensor-parallel size",
    when={"megatron-core": ">=0.15,<0.21"},
    kind="correction",
    actions=[
        wrap("megatron.core.transformer.attention:Attention.__init__", mark_offsets, needed=mentions("core_attention"))
    ],
)
