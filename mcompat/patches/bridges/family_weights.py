"""megatron-bridge misplaces, or cannot place, some weights of single families.

- From 0.4 to 0.6, gpt-oss's `gate_up_proj` is transposed by its shape, and so not at all where it is square.
- On 0.5, Qwen3-VL-MoE's ungrouped experts look for a weight each, though the checkpoint has them stacked.
- On 0.6, EXAONE 4 has no name for an output layer that is not tied.

It can go when 0.8 is the oldest release.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, not_, wrap
from mcompat.patches.bridges._targets import MODELS, megatron_bridge


def transpose_square(original: Function) -> Function:
    def maybe_modify_loaded_hf_weight(self: Any, hf_param: Any, hf_state_dict: Any) -> Any:
        weight = original(self, hf_param, hf_state_dict)
        # Weights that come from MXFP4 blocks are the right way round.
        is_stored = isinstance(hf_param, str) and hf_param.endswith(".gate_up_proj") and hf_param in hf_state_dict
        if not is_stored or weight.shape[-1] != weight.shape[-2]:
            return weight
        corrected(PATCH.id, "gpt-oss's square gate_up_proj would be loaded transposed")
        return weight.transpose(-1, -2)

    return maybe_modify_loaded_hf_weight


def read_stacked_experts(original: Function) -> Function:
    """Without names of their own, `megatron-bridge-local-layers` gives them those of grouped experts."""

    def mapping_registry(self: Any) -> Any:
        registry, state = original(self), getattr(getattr(self, "hf_pretrained", None), "state", None)
        if state is None or not any(name.endswith("experts.gate_up_proj") for name in state.source.get_all_keys()):
            return registry
        return type(registry)(*(each for each in registry.mappings if ".local_experts." not in each.megatron_param))

    return mapping_registry


def name_the_head(original: Function) -> Function:
    def mapping_registry(self: Any) -> Any:
        from megatron.bridge.models.conversion.param_mapping import AutoMapping

        registry = original(self)
        return type(registry)(*registry.mappings, AutoMapping("output_layer.weight", "lm_head.weight"))

    return mapping_registry


PATCH = Patch(
    id="megatron-bridge-family-weights",
    symptom="Wrong logits for a gpt-oss whose hidden size is twice its experts' width",
    when=megatron_bridge(">=0.4,<0.8"),
    kind="correction",
    actions=[
        wrap(
            f"{MODELS}.gpt_oss.gpt_oss_bridge:GPTOSSBridge.maybe_modify_loaded_hf_weight",
            transpose_square,
            needed=not_(mentions(".mlp.experts.gate_up_proj")),
        ),
        wrap(
            f"{MODELS}.qwen_vl.qwen3_vl_bridge:Qwen3VLMoEBridge.mapping_registry",
            read_stacked_experts,
            needed=not_(mentions("moe_experts_stored_packed")),
            when=megatron_bridge("==0.5.*"),
        ),
        wrap(
            f"{MODELS}.exaone.exaone4.exaone4_bridge:Exaone4Bridge.mapping_registry",
            name_the_head,
            needed=not_(mentions("lm_head.weight")),
            when=megatron_bridge(">=0.6"),
        ),
    ],
)
