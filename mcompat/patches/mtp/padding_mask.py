"""Keep padding out of the routers of multi-token prediction as 0.20 does. Opt-in: it changes their side losses.

0.16 and 0.17 give those layers no `padding_mask`. 0.18 and 0.19 shift it so that the emptied places count as tokens,
and under sequence parallelism within one rank's part.
"""

from __future__ import annotations

import functools
from contextvars import ContextVar
from typing import Any

from mcompat.engine import Function, Patch, has_parameter, lacks_parameter, wrap
from mcompat.patches import _shadow
from mcompat.patches._declare import on
from mcompat.patches._shadow import setting
from mcompat.patches.mtp._targets import LAYER

# The whole micro-batch's, as far as it has been shifted.
_mask: ContextVar[Any] = ContextVar("mask", default=None)


def keep_the_mask(original: Function) -> Function:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        mask, tokens = kwargs.get("padding_mask"), args[0] if args else kwargs.get("input_ids")
        if mask is None or not self.mtp_process or mask.shape != getattr(tokens, "shape", None):
            return original(self, *args, **kwargs)
        with setting(_mask, mask):
            return original(self, *args, **kwargs)

    return forward


def _next_mask(layer: Any, packed: Any) -> Any:
    from megatron.core.parallel_state import get_tensor_model_parallel_group

    from mcompat.patches.mtp.impl.weights import shift

    _mask.set(mask := shift((~_mask.get()).int(), layer.config, layer.cp_group, packed) == 0)
    group = getattr(layer, "tp_group", None) or get_tensor_model_parallel_group()
    return mask.chunk(group.size(), 1)[group.rank()].contiguous() if layer.config.sequence_parallel else mask


def hand_it_down(original: Function) -> Function:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _mask.get() is None:
            return original(self, *args, **kwargs)
        mask, project = _next_mask(self, kwargs.get("packed_seq_params")), self._proj_and_transformer_layer
        inner = getattr(self, "mtp_model_layer", None) or self.transformer_layer

        @functools.wraps(project)
        def masked(*args: Any, **kwargs: Any) -> Any:  # recomputation calls this again, later
            with _shadow.attribute(inner, "forward", functools.partial(inner.forward, padding_mask=mask)):
                return project(*args, **kwargs)

        with _shadow.attribute(self, "_proj_and_transformer_layer", masked):
            return original(self, *args, **kwargs)

    return forward


def shift_it_whole(original: Function) -> Function:
    def _get_embeddings(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _mask.get() is None:
            return original(self, *args, **kwargs)
        tokens, positions, _, *others = original(self, *args, **kwargs | {"padding_mask": None})
        return tokens, positions, _next_mask(self, kwargs.get("packed_seq_params")), *others

    return _get_embeddings


PATCH = Patch(
    id="mtp-padding-mask",
    symptom="With a padding mask, the side losses of the prediction layers' routers differ from later releases'",
    when=on(">=0.16,<0.20"),
    opt_in=True,
    kind="alignment",
    actions=[
        wrap(
            "megatron.core.models.gpt.gpt_model:GPTModel.forward", keep_the_mask, needed=has_parameter("padding_mask")
        ),
        wrap(f"{LAYER}.forward", hand_it_down, needed=lacks_parameter("padding_mask"), when=on("<0.18")),
        wrap(f"{LAYER}._get_embeddings", shift_it_whole, needed=has_parameter("padding_mask"), when=on(">=0.18")),
    ],
)
