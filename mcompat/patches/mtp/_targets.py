"""Where multi-token prediction lives, and where each release computes its loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mcompat.engine import Action, Function, mentions, wrap
from mcompat.patches._declare import on

MODULE = "megatron.core.transformer.multi_token_prediction"
BLOCK, LAYER = f"{MODULE}:MultiTokenPredictionBlock", f"{MODULE}:MultiTokenPredictionLayer"
ROLL = f"{MODULE}:roll_tensor"
POSTPROCESS = "megatron.core.models.gpt.gpt_model:GPTModel._postprocess"
_LOSSES = {
    f"{BLOCK}.forward": "<0.14",
    POSTPROCESS: ">=0.14,<0.17",
    f"{MODULE}:process_mtp_loss": ">=0.17",
}


def wrap_loss(make: Callable[[Any], Function]) -> list[Action]:
    return [
        wrap(target, make, needed=mentions("MTPLossAutoScaler"), when=on(range_)) for target, range_ in _LOSSES.items()
    ]
