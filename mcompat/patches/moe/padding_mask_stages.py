"""Under sequence parallelism, only the first pipeline stage gives its routers this rank's part of `padding_mask`.

The others raise on the whole mask. They take their part too; a mask that is already one rank's is left alone. The
patch can go when `GPTModel` splits the mask on every stage.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, has_parameter, wrap


def take_own_part(original: Function) -> Function:
    def _preprocess(self: Any, *args: Any, **kwargs: Any) -> Any:
        mask = kwargs.get("padding_mask")
        if mask is not None and self.config.sequence_parallel and not self.pre_process:
            group, received = self.pg_collection.tp, self.decoder.input_tensor
            if received is not None and mask.shape[1] == len(received) * group.size():
                kwargs["padding_mask"] = mask.chunk(group.size(), 1)[group.rank()].contiguous()
        return original(self, *args, **kwargs)

    return _preprocess


PATCH = Patch(
    id="padding-mask-later-stages",
    symptom="RuntimeError: The size of tensor a (32) must match the size of tensor b (64), in z_loss_func",
    when={"megatron-core": ">=0.16"},
    actions=[
        wrap(
            "megatron.core.models.gpt.gpt_model:GPTModel._preprocess",
            take_own_part,
            needed=has_parameter("padding_mask"),
        )
    ],
)
