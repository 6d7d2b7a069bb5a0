"""megatron-bridge's Qwen3-VL providers build TransformerEngine's layers, whatever their `transformer_layer_spec` says.

Where TransformerEngine is absent, the language model gets Megatron's own layers, or with `MCOMPAT_BACKEND=torch` those
of the [torch backend](backend.md). From 0.4 the vision tower is written in terms of TransformerEngine too, and is
refused if that backend is off.

It can go when these providers honour `transformer_layer_spec`.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch
from mcompat.patches.backend._targets import is_served
from mcompat.patches.bridges._qwen3_vl import MEGATRON_BRIDGE_VL, wrap_if_present
from mcompat.patches.bridges._targets import MEGATRON_BRIDGE, without_te


def build_local(original: Function) -> Function:
    def spec(*args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.bridges.impl.local_layers import layer_spec, takes_backend

        if takes_backend({}):
            return original(*args, **kwargs)
        return layer_spec("RMSNorm", kwargs.get("num_experts"), kwargs.get("qk_layernorm", False))

    return spec


def refuse_vision_tower(original: Function) -> Function:
    def spec(*args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.bridges.impl.stand_ins import needs

        if not is_served():
            needs("From megatron-bridge 0.4, the vision tower of Qwen3-VL", layers=True)
        return original(*args, **kwargs)

    return spec


PATCH = Patch(
    id="megatron-bridge-qwen3-vl-local-layers",
    symptom="NameError: name 'TESpecProvider' is not defined",
    when=MEGATRON_BRIDGE,
    actions=[
        wrap_if_present(
            (MEGATRON_BRIDGE_VL[0], ""),
            "qwen3_vl_provider:get_gpt_layer_with_transformer_engine_spec",
            build_local,
            without_te,
        ),
        wrap_if_present(
            MEGATRON_BRIDGE_VL, "model:get_vit_layer_with_transformer_engine_spec", refuse_vision_tower, without_te
        ),
    ],
)
