"""Multi-token prediction raises under full recomputation in five cases.

0.14 and 0.15 lack an import that `recompute_method="block"` needs. 0.16 and 0.17 try to save a packed batch's
description as a tensor. 0.18 passes a padding mask that the recomputation does not take, even when there is none. And
every release demands `recompute_num_layers=1`, on the last pipeline stage alone, though a prediction layer is
recomputed by itself whatever the number. With `distribute_saved_activations` it splits states that are still needed;
that one tensor is kept whole. All run, with the gradients of no recomputation.
"""

from __future__ import annotations

import copy
import functools
import warnings
from typing import Any

from mcompat.engine import Function, Patch, add, lacks_parameter, mentions, wrap
from mcompat.patches import _shadow
from mcompat.patches._declare import on
from mcompat.patches.attention._shared import Argument
from mcompat.patches.mtp._targets import LAYER, MODULE

TARGET = f"{LAYER}._checkpointed_forward"


def keep_packing_aside(original: Function) -> Function:
    def _checkpointed_forward(self: Any, forward_func: Function, *args: Any, **kwargs: Any) -> Any:
        if (packed := kwargs.get("packed_seq_params")) is None:
            return original(self, forward_func, *args, **kwargs)
        packing = Argument(forward_func, "packed_seq_params")

        def forward(*args: Any, **kwargs: Any) -> Any:
            return forward_func(*packing.set(args, kwargs, packed), **kwargs)

        return original(self, forward, *args, **kwargs | {"packed_seq_params": None})

    return _checkpointed_forward


def take_the_mask(original: Function) -> Function:
    def _checkpointed_forward(self: Any, *args: Any, padding_mask: Any = None, **kwargs: Any) -> Any:
        if padding_mask is not None:
            # The recomputation looks the method up again later, when the layer may hold another micro-batch's mask.
            masked, self = (
                functools.partial(self._proj_and_transformer_layer, padding_mask=padding_mask),
                copy.copy(self),
            )
            self._proj_and_transformer_layer = masked
        return original(self, *args, **kwargs)

    return _checkpointed_forward


def one_layer_at_a_time(original: Function) -> Function:
    def _checkpointed_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        whole = _shadow.attribute(self.config, "distribute_saved_activations", False)
        with whole, _shadow.attribute(self.config, "recompute_num_layers", 1):
            return original(self, *args, **kwargs)

    return _checkpointed_forward


PATCH = Patch(
    id="mtp-recompute",
    symptom="TypeError: save_for_backward can only save variables, but argument 10 is of type PackedSeqParams",
    when=on(">=0.14"),
    actions=[
        add(f"{MODULE}:warnings", lambda: warnings, when=on("<0.16")),
        wrap(TARGET, one_layer_at_a_time, needed=mentions("recompute_num_layers must be 1 for MTP recompute")),
        wrap(TARGET, keep_packing_aside, confirm=mentions("checkpoint"), when=on(">=0.16,<0.18")),
        wrap(TARGET, take_the_mask, needed=lacks_parameter("padding_mask"), when=on(">=0.18,<0.19")),
    ],
)
