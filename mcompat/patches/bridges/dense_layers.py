"""The bridges have no names for the dense layers of a Qwen MoE model with `mlp_only_layers` or `decoder_sparse_step`.

They now have them, and megatron-bridge builds such a model layer by layer. The `*-ignored-config` patches carry over
which layers are dense.

It can go when the bridges read these two fields.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from mcompat.engine import Function, Patch, mentions, replace, wrap
from mcompat.patches.bridges._targets import AUTO_BRIDGE, MBRIDGE, MEGATRON_BRIDGE, MODELS


def with_dense_names(table: dict[str, list[str]]) -> dict[str, list[str]]:
    layer = "model.layers.{layer_number}"
    return {
        **table,
        "mlp.linear_fc1.weight": [f"{layer}.mlp.gate_proj.weight", f"{layer}.mlp.up_proj.weight"],
        "mlp.linear_fc1.layer_norm_weight": [f"{layer}.post_attention_layernorm.weight"],
        "mlp.linear_fc2.weight": [f"{layer}.mlp.down_proj.weight"],
    }


def add_dense_mappings(original: Function) -> Function:
    def mapping_registry(self: Any) -> Any:
        from megatron.bridge.models.conversion.param_mapping import AutoMapping, GatedMLPMapping

        registry, ours, theirs = original(self), "decoder.layers.*.mlp", "model.layers.*"
        if registry.megatron_to_hf_lookup("decoder.layers.0.mlp.linear_fc2.weight"):
            return registry
        gate, up = (f"{theirs}.mlp.{name}_proj.weight" for name in ("gate", "up"))
        return type(registry)(
            *registry.mappings,
            GatedMLPMapping(f"{ours}.linear_fc1.weight", gate=gate, up=up),
            AutoMapping(f"{ours}.linear_fc1.layer_norm_weight", f"{theirs}.post_attention_layernorm.weight"),
            AutoMapping(f"{ours}.linear_fc2.weight", f"{theirs}.mlp.down_proj.weight"),
        )

    return mapping_registry


def build_layer_by_layer(original: Function) -> Function:
    def to_megatron_provider(self: Any, *args: Any, **kwargs: Any) -> Any:
        from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

        from mcompat.patches.bridges.impl.hf_config import config_of

        provider = original(self, *args, **kwargs)
        if getattr(config_of(self), "model_type", None) == "qwen3_moe" and isinstance(provider.moe_layer_freq, list):
            provider.transformer_layer_spec = partial(get_gpt_decoder_block_spec, use_transformer_engine=True)
        return provider

    return to_megatron_provider


_SYMPTOM = "UsageError: The checkpoint lacks model.layers.0.mlp.gate.weight, for a Qwen MoE model with mlp_only_layers"

PATCHES = (
    Patch(
        id="mbridge-dense-layers",
        symptom=_SYMPTOM,
        when=MBRIDGE,
        actions=[
            replace(
                "mbridge.models.qwen2moe:Qwen2MoEBridge._MLP_MAPPING",
                with_dense_names,
                needed=lambda table: "mlp.linear_fc2.weight" not in table,
            )
        ],
    ),
    Patch(
        id="megatron-bridge-dense-layers",
        symptom=_SYMPTOM,
        when=MEGATRON_BRIDGE,
        actions=[
            wrap(
                f"{MODELS}.qwen.qwen3_moe_bridge:Qwen3MoEBridge.mapping_registry",
                add_dense_mappings,
                confirm=mentions("MegatronMappingRegistry"),
            ),
            wrap(f"{AUTO_BRIDGE}.to_megatron_provider", build_layer_by_layer, confirm=mentions("provider_bridge")),
        ],
    ),
)
