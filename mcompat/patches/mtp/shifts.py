"""Multi-token prediction shifts its tokens wrongly, or not at all, in three layouts.

On 0.12 and 0.13 it shifts within one context-parallel rank's share, and on 0.16 to 0.19 it ignores the gaps between
packed sequences, so it trains on wrong labels without an error. To 0.15 it rejects packed batches, on the last pipeline
stage alone. Each token gets the next of its own sequence, as on 0.20, with any attention.

It can go when 0.20 is the oldest release.
"""

from __future__ import annotations

import contextlib
import functools
from contextvars import ContextVar
from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, not_, wrap
from mcompat.patches import _shadow
from mcompat.patches._declare import on
from mcompat.patches._shadow import setting
from mcompat.patches.attention._shared import Argument
from mcompat.patches.mtp._targets import BLOCK, LAYER, POSTPROCESS, ROLL

ID = "local-attention-mtp"
_REJECTS_PACKING = mentions("multi token prediction + sequence packing is not yet supported.")
# The keywords that this release does not hand to `roll_tensor`.
_withheld: ContextVar[dict[str, Any] | None] = ContextVar("withheld", default=None)


def _has_gaps(packed: Any) -> bool:
    padded = getattr(packed, "cu_seqlens_q_padded", None)
    return padded is not None and padded is not packed.cu_seqlens_q and not padded.equal(packed.cu_seqlens_q)


def roll_within_sequences(original: Function) -> Function:
    packing = Argument(original, "packed_seq_params")

    def roll_tensor(*args: Any, **kwargs: Any) -> Any:
        if _has_gaps(packing.get(args, kwargs)):
            corrected(ID, "multi-token prediction would shift its labels across the gaps between packed sequences")
        elif not _withheld.get():
            return original(*args, **kwargs)
        from mcompat.patches.mtp.impl import rolling

        return rolling.roll_tensor(*args, **kwargs | (_withheld.get() or {}))

    return roll_tensor


def tell_the_layout(original: Function) -> Function:
    packing = Argument(original, "packed_seq_params")

    def forward(*args: Any, **kwargs: Any) -> Any:
        self, packed = args[0], packing.get(args, kwargs)
        withheld = {} if packed is None else {"packed_seq_params": packed}
        if self.config.context_parallel_size > 1 and not hasattr(self, "cp_group"):
            from megatron.core.parallel_state import get_context_parallel_group

            corrected(ID, "multi-token prediction would shift its labels within one context-parallel rank's share")
            withheld["cp_group"] = get_context_parallel_group()
        with setting(_withheld, withheld):
            return original(*args, **kwargs)

    return forward


def pack_past_the_check(original: Function) -> Function:
    packing = Argument(original, "packed_seq_params")

    def forward(*args: Any, **kwargs: Any) -> Any:
        self, packed = args[0], packing.get(args, kwargs)
        if packed is None:
            return original(*args, **kwargs)

        def with_packing(function: Function, *args: Any, **kwargs: Any) -> Any:
            return function(*Argument(function, "packed_seq_params").set(args, kwargs, packed), **kwargs)

        # From 0.14 recomputation keeps the method that it is given, and calls it again after this call has ended.
        inner = "_proj_and_transformer_layer"
        owner, name = (self, inner) if hasattr(self, inner) else (self.transformer_layer, "forward")
        with contextlib.ExitStack() as stack:
            stack.enter_context(_shadow.attribute(owner, name, functools.partial(with_packing, getattr(owner, name))))
            stack.enter_context(setting(_withheld, {**(_withheld.get() or {}), "packed_seq_params": packed}))
            return original(*packing.set(args, kwargs, None), **kwargs)

    return forward


PATCH = Patch(
    id=ID,
    symptom="AssertionError: multi token prediction + sequence packing is not yet supported.",
    when=on(">=0.12,<0.20"),
    kind="correction",
    actions=[
        wrap(ROLL, roll_within_sequences, needed=not_(mentions("cu_seqlens_q_padded"))),
        wrap(f"{BLOCK}.forward", tell_the_layout, needed=mentions("roll_tensor"), when=on("<0.14")),
        wrap(POSTPROCESS, tell_the_layout, needed=mentions("roll_tensor"), when=on(">=0.14,<0.16")),
        wrap(f"{LAYER}.forward", pack_past_the_check, needed=_REJECTS_PACKING, when=on("<0.16")),
    ],
)
