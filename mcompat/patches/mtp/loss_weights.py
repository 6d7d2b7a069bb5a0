"""Weight the multi-token prediction loss as 0.21 does. Opt-in: it changes the gradients.

To 0.20 each context-parallel rank divides by its own count of tokens, so a token weighs more on a rank that has few.
With `calculate_per_token_loss`, 0.12 to 0.16 also do not make up for the tokens that each shift loses. And 0.12 gives a
shifted token the learned position of the one before it. The logged losses stay as they are.
"""

from __future__ import annotations

import contextlib
from contextvars import ContextVar
from typing import Any

from mcompat.engine import Function, Patch, mentions, signature_of, wrap
from mcompat.patches import _shadow
from mcompat.patches._declare import on
from mcompat.patches._shadow import setting
from mcompat.patches.attention._shared import Argument
from mcompat.patches.mtp._targets import BLOCK, MODULE, wrap_loss
from mcompat.versions import matches

# What the gradient of each depth still to come is multiplied by.
_factors: ContextVar[list[Any] | None] = ContextVar("factors", default=None)


def work_out_factors(original: Function) -> Function:
    signature, reweights = signature_of(original), matches(">=0.17")

    def compute_loss(*args: Any, **kwargs: Any) -> Any:
        config = getattr(args[0], "config", None) if args and not reweights else None
        if config is not None and not (config.mtp_num_layers and getattr(args[0], "post_process", True)):
            return original(*args, **kwargs)
        call = signature.bind(*args, **kwargs).arguments
        config = config or call["config"]
        per_token = config.calculate_per_token_loss
        if config.context_parallel_size == 1 and (reweights or not per_token):
            return original(*args, **kwargs)
        from mcompat.patches.mtp.impl.weights import factors

        with contextlib.ExitStack() as stack:
            stack.enter_context(setting(_factors, factors(config, call, divides=reweights or not per_token)))
            if reweights:  # its own weight is zero on a rank whose only tokens were shifted in, and could not be undone
                stack.enter_context(_shadow.attribute(config, "calculate_per_token_loss", False))
            return original(*args, **kwargs)

    return compute_loss


def apply_factor(original: Function) -> Function:
    def forward(ctx: Any, output: Any, mtp_loss: Any) -> Any:
        if (factors := _factors.get()) and mtp_loss.requires_grad:
            mtp_loss.register_hook(factors.pop(0).mul)
        return original(ctx, output, mtp_loss)

    return forward


def shift_positions(original: Function) -> Function:
    embedding, positions, packing = (Argument(original, n) for n in ("embedding", "position_ids", "packed_seq_params"))

    def forward(*args: Any, **kwargs: Any) -> Any:
        embed, shifted = embedding.get(args, kwargs), positions.get(args, kwargs)
        if not getattr(embed, "add_position_embedding", False):
            return original(*args, **kwargs)
        from mcompat.patches.mtp.impl.weights import shift

        def embed_shifted(input_ids: Any, position_ids: Any) -> Any:
            nonlocal shifted
            shifted = shift(shifted, args[0].config, None, packing.get(args, kwargs))
            return embed(input_ids=input_ids, position_ids=shifted)

        return original(*embedding.set(args, kwargs, embed_shifted), **kwargs)

    return forward


PATCH = Patch(
    id="mtp-loss-weights",
    symptom="The gradient of multi-token prediction changes with the context-parallel size",
    when=on(">=0.12,<0.21"),
    opt_in=True,
    kind="alignment",
    actions=[
        *wrap_loss(work_out_factors),
        wrap(f"{MODULE}:MTPLossAutoScaler.forward", apply_factor, needed=mentions("save_for_backward")),
        wrap(f"{BLOCK}.forward", shift_positions, confirm=mentions("roll_tensor"), when=on("<0.13")),
    ],
)
