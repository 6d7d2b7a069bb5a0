"""mbridge, and megatron-bridge before 0.6, export tensors that autograd still tracks.

Each keeps its graph alive, `.numpy()` and sending it to another process raise, and a change in place raises too. The
exported tensors are now detached.

It can go when mbridge's wheel detaches them.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, mentions, wrap
from mcompat.patches.bridges._targets import BRIDGE, MBRIDGE, MODEL_BRIDGE, megatron_bridge


def detach(original: Function) -> Function:
    import torch

    def untracked(*args: Any, **kwargs: Any) -> Any:
        for pair in original(*args, **kwargs):
            name, weight = pair
            yield getattr(pair, "_make", tuple)((name, weight.detach()))

    def export(*args: Any, **kwargs: Any) -> Any:
        yield from torch.no_grad()(untracked)(*args, **kwargs)

    return export


PATCHES = tuple(
    Patch(
        id=f"{next(iter(when))}-detached-export",
        symptom="RuntimeError: Can't call numpy() on Tensor that requires grad",
        when=when,
        actions=[wrap(target, detach, confirm=mentions(name))],
    )
    for when, target, name in (
        (MBRIDGE, f"{BRIDGE}.export_weights", "_weight_to_hf_format"),
        (megatron_bridge("<0.6"), f"{MODEL_BRIDGE}.stream_weights_megatron_to_hf", "megatron_to_hf"),
    )
)
