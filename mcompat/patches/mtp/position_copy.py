"""Under pipelining, multi-token prediction trains a second copy of the learned positions, on every release.

Megatron ties the word embeddings of the two stages and not their positions, so each copy gets only part of the
gradient. Training is refused on every stage, when the model is wrapped for it. Frozen positions and inference are
right, and go on. Use rotary positions or one pipeline stage.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, has_parameter, refuse, wrap
from mcompat.patches.attention._shared import Argument


def _has_two_copies(model: Any) -> bool:
    """The same on every stage."""
    return (
        getattr(model, "position_embedding_type", None) == "learned_absolute"
        and hasattr(model, "mtp_process")
        and bool(model.config.mtp_num_layers)
        and model.config.pipeline_model_parallel_size > 1
    )


def _some_stage_trains_a_copy(model: Any) -> bool:
    import torch
    from megatron.core.parallel_state import get_pipeline_model_parallel_group

    trains = model.mtp_process and not model.pre_process and model.embedding.position_embeddings.weight.requires_grad
    count = torch.tensor(int(trains), device=torch.cuda.current_device())
    torch.distributed.all_reduce(count, group=getattr(model, "pp_group", None) or get_pipeline_model_parallel_group())
    return bool(count)


def refuse_training(original: Function) -> Function:
    chunk = Argument(original, "module")

    def __init__(*args: Any, **kwargs: Any) -> None:
        for model in filter(_has_two_copies, chunk.get(args, kwargs).modules()):
            if _some_stage_trains_a_copy(model):
                why = "its stages would train two copies of them apart. Use rotary positions or one pipeline stage"
                refuse("Multi-token prediction with pipelining and learned positions", why=why)
        original(*args, **kwargs)

    return __init__


PATCH = Patch(
    id="mtp-position-copy",
    symptom="With multi-token prediction, the gradient of the learned positions changes with the pipeline size",
    when={"megatron-core": ">=0.12"},
    kind="correction",
    actions=[
        wrap(
            "megatron.core.distributed.distributed_data_parallel:DistributedDataParallel.__init__",
            refuse_training,
            needed=has_parameter("module"),
        )
    ],
)
