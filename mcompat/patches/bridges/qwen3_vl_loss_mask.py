"""`Qwen3VLModel.forward` rejects `loss_mask`, which frameworks pass to every model.

No wheel has the fault. It is in the megatron-bridge 0.2 tags and in mbridge checkouts of October 2025, so only the
signature decides. The mask is forwarded to the language model: dropping it would change the gradients of multi-token
prediction. A model that takes it already is left alone.

It can go when nobody pins those checkouts.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, all_of, has_parameter, signature_of
from mcompat.patches.bridges._qwen3_vl import MBRIDGE_VL, MEGATRON_BRIDGE_VL, rejects, wrap_if_present
from mcompat.patches.bridges._targets import MBRIDGE, MEGATRON_BRIDGE


def forward_loss_mask(original: Function) -> Function:
    signature = signature_of(original)

    def forward(*args: Any, loss_mask: Any = None, **kwargs: Any) -> Any:
        if loss_mask is None:
            return original(*args, **kwargs)
        # The model spreads `extra_block_kwargs` into its call of the language model.
        call = signature.bind(*args, **kwargs)
        extra = call.arguments.get("extra_block_kwargs") or {}
        call.arguments["extra_block_kwargs"] = {**extra, "loss_mask": loss_mask}
        return original(*call.args, **call.kwargs)

    return forward


_NEEDED = all_of(rejects("loss_mask"), has_parameter("extra_block_kwargs"))

PATCHES = tuple(
    Patch(
        id=f"{next(iter(bridge))}-qwen3-vl-loss-mask",
        symptom="TypeError: Qwen3VLModel.forward() got an unexpected keyword argument 'loss_mask'",
        when=bridge,
        actions=[wrap_if_present(home, "model:Qwen3VLModel.forward", forward_loss_mask, _NEEDED)],
    )
    for bridge, home in ((MBRIDGE, MBRIDGE_VL), (MEGATRON_BRIDGE, MEGATRON_BRIDGE_VL))
)
