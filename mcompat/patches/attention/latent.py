"""Multi-latent attention (MLA) builds and runs with the local attention, packed or not.

MLA tells its core attention the widths of its keys and values, `k_channels` and `v_channels`. Only
TransformerEngine's takes them, so Megatron's own local MLA spec cannot be built on any release. The patch sets the
local attention's output width and default scale from them. From 0.20 the layer also passes TransformerEngine's
`QuantizedTensor` to `isinstance` when it is None; there it becomes a class that no tensor belongs to.

It can go when `DotProductAttention` takes both widths.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, lacks_parameter, replace, wrap
from mcompat.patches.attention._shared import CORE_ATTENTION, Argument


class NeverQuantized:
    """Without TransformerEngine no tensor is one of its quantized tensors."""


def accept_widths(original: Function) -> Function:
    scale = Argument(original, "softmax_scale")

    def __init__(*args: Any, k_channels: int | None = None, v_channels: int | None = None, **kwargs: Any) -> None:
        if k_channels is not None and scale.get(args, kwargs) is None:
            args = scale.set(args, kwargs, k_channels**-0.5)
        original(*args, **kwargs)
        if v_channels is not None:
            args[0].hidden_size_per_partition = args[0].num_attention_heads_per_partition * v_channels

    return __init__


PATCH = Patch(
    id="local-latent-attention",
    symptom="TypeError: DotProductAttention.__init__() got an unexpected keyword argument 'k_channels'",
    when={"megatron-core": ">=0.11"},
    actions=[
        wrap(f"{CORE_ATTENTION}.__init__", accept_widths, needed=lacks_parameter("k_channels", "v_channels")),
        replace(
            "megatron.core.transformer.multi_latent_attention:QuantizedTensor",
            lambda _: NeverQuantized,
            needed=lambda value: value is None,
            when={"megatron-core": ">=0.20"},
        ),
    ],
    covers=[f"{CORE_ATTENTION}(k_channels)", f"{CORE_ATTENTION}(v_channels)"],
)
