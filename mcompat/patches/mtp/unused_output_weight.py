"""To 0.15, multi-token prediction with tied embeddings, pipelining and `overlap_grad_reduce` raises in the first step.

The last stage computes its logits with its copy of the embedding, and the reduction waits for the gradient of an output
weight that nothing uses. That weight is frozen. The patch can go when 0.16 is the oldest release.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, has_parameter, wrap
from mcompat.patches.attention._shared import Argument


def freeze_it(original: Function) -> Function:
    model, settings = Argument(original, "module"), Argument(original, "ddp_config")

    def __init__(*args: Any, **kwargs: Any) -> None:
        for module in model.get(args, kwargs).modules() if settings.get(args, kwargs).overlap_grad_reduce else ():
            if all(
                getattr(module, name, False)
                for name in ("mtp_process", "share_embeddings_and_output_weights", "post_process")
            ):
                weight = module.output_layer.weight
                if weight is not None and weight is not module.shared_embedding_or_output_weight():
                    weight.requires_grad_(False)
        original(*args, **kwargs)

    return __init__


PATCH = Patch(
    id="mtp-unused-output-weight",
    symptom="AssertionError: Communication call has not been issued for this bucket",
    when={"megatron-core": ">=0.12,<0.16"},
    actions=[
        wrap(
            "megatron.core.distributed.distributed_data_parallel:DistributedDataParallel.__init__",
            freeze_it,
            needed=has_parameter("module"),
        )
    ],
)
