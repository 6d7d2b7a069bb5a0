"""Multi-latent attention (MLA) builds and runs with the local attention, packed or not.

MLA tells its core attention the widths of its keys and values, `k_channels` and `v_channels`. Only
TransformerEngine's takes them, so Megatron's own local MLA spec cannot be built on any release. The patch sets the
local attention's output width and default scale from them. From 0.20 the layer also passes TransformerEngine's
`QuantizedTensor` to `isinstance` when it is None; there it becomes a class that no tensor belongs to.

Training it under tensor parallelism is refused. The heads share one rotary key, whose gradient Megatron's local layers
do not sum over the ranks, so the loss would be right and the gradients wrong.

It can go when `DotProductAttention` takes both widths.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, lacks_parameter, refuse, replace, wrap
from mcompat.patches.attention._shared import CORE_ATTENTION, Argument


class NeverQuantized:
    """Without TransformerEngine no tensor is one of its quantized tensors."""


def refuse_gradients(attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    import torch

    if torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in (*args, *kwargs.values())):
        why = "the gradient of the heads' shared rotary key would not be summed over the ranks"
        refuse("training multi-latent attention under tensor parallelism without TransformerEngine", why=why)


def accept_widths(original: Function) -> Function:
    scale = Argument(original, "softmax_scale")

    def __init__(*args: Any, k_channels: int | None = None, v_channels: int | None = None, **kwargs: Any) -> None:
        if k_channels is not None and scale.get(args, kwargs) is None:
            args = scale.set(args, kwargs, k_channels**-0.5)
        original(*args, **kwargs)
        if v_channels is not None:
            args[0].hidden_size_per_partition = args[0].num_attention_heads_per_partition * v_channels
            if args[0].config.tensor_model_parallel_size > 1:
                # Here and not on the layer, whose `forward` frameworks replace.
                args[0].register_forward_pre_hook(refuse_gradients, with_kwargs=True)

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
