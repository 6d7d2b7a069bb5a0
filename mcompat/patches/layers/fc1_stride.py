"""A gated MLP's `linear_fc1` says `partition_stride == 2` from 0.16, and 1 before, with the same layout of data.

Each tensor-parallel rank holds its share of the gate and then its share of the up projection. A gather that trusts the
attribute therefore mixes the two on 0.11 to 0.15, with no error. This patch sets it to 2 there, for dense MLPs, shared
experts and sequential experts; no weight changes. It is opt-in, because code written for those releases asserts that
the stride is 1, Megatron-FSDP among it.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, mentions, not_, wrap


def mark_stride(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        for name in ("weight", "bias") if self.config.gated_linear_unit else ():
            parameter = getattr(self.linear_fc1, name, None)
            if getattr(parameter, "tensor_model_parallel", False):
                parameter.partition_stride = 2  # type: ignore[union-attr]

    return __init__


PATCH = Patch(
    id="gated-fc1-stride",
    symptom="Weights gathered by partition_stride have the gate and up halves of linear_fc1 mixed",
    when={"megatron-core": ">=0.11,<0.16"},
    opt_in=True,
    kind="alignment",
    actions=[wrap("megatron.core.transformer.mlp:MLP.__init__", mark_stride, needed=not_(mentions("stride")))],
)
