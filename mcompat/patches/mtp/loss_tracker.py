"""0.19 replaces `MTPLossLoggingHelper.save_loss_to_tracker`, which verl's and ROLL's own prediction losses call.

It is back, with `reduce_loss_in_tracker` and `clean_loss_in_tracker`. They keep `tracker["values"]` as on 0.18, and
`track_mtp_metrics` reports it. The loss that Megatron computes itself stays under its new key. If both record a loss,
`total_loss_dict` gets their sum, and a writer gets one after the other.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from mcompat.engine import Function, Patch, add, mentions, wrap
from mcompat.engine.actions import load
from mcompat.patches._declare import on
from mcompat.patches.mtp._targets import MODULE

_HELPER, _SOURCE = f"{MODULE}:MTPLossLoggingHelper", "mcompat.patches.mtp.impl.loss_tracker"
_METHODS = ("save_loss_to_tracker", "reduce_loss_in_tracker", "clean_loss_in_tracker")


def _static(name: str) -> Any:
    return staticmethod(load(f"{_SOURCE}:{name}"))


def report_saved_losses(original: Function) -> Function:
    def track_mtp_metrics(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        load(f"{_SOURCE}:report")(*args, **kwargs)

    return track_mtp_metrics


PATCH = Patch(
    id="mtp-loss-tracker",
    symptom="AttributeError: type object 'MTPLossLoggingHelper' has no attribute 'save_loss_to_tracker'",
    when=on(">=0.19"),
    actions=[
        *(add(f"{_HELPER}.{name}", partial(_static, name)) for name in _METHODS),
        wrap(f"{_HELPER}.track_mtp_metrics", report_saved_losses, needed=mentions("reduce_metrics_in_tracker")),
    ],
)
