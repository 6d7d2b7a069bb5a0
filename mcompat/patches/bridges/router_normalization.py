"""mbridge, and megatron-bridge before 0.6, fix the order of softmax and top-k and ignore `norm_topk_prob`.

Qwen MoE models whose config differs from that of the released ones get wrong logits, as does Mixtral in mbridge.
`moe_router_pre_softmax` now follows the config. A value that the user sets still wins.

It can go when mbridge reads `norm_topk_prob`.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, wrap
from mcompat.patches.bridges._targets import AUTO_BRIDGE, LLM_BRIDGE, MBRIDGE, megatron_bridge

_FAULT = "the router would weigh its experts otherwise than the model's config says"


def _router_fields(config: Any) -> dict[str, bool]:
    # A softmax over the chosen experts equals a softmax over all of them that is normalised afterwards.
    family = getattr(config, "model_type", None)
    if family == "mixtral":
        return {"moe_router_pre_softmax": False}
    return {"moe_router_pre_softmax": not config.norm_topk_prob} if family in ("qwen2_moe", "qwen3_moe") else {}


def for_mbridge(original: Function) -> Function:
    def _build_base_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        fields = _router_fields(self.hf_config)
        if any(kwargs.get(name, False) != value and name not in self.extra_args for name, value in fields.items()):
            corrected("mbridge-router-normalization", _FAULT)
        return original(self, *args, **{**kwargs, **fields})

    return _build_base_config


def for_megatron_bridge(original: Function) -> Function:
    from mcompat.patches.bridges.impl.hf_config import config_of

    def to_megatron_provider(self: Any, *args: Any, **kwargs: Any) -> Any:
        provider = original(self, *args, **kwargs)
        for name, value in _router_fields(config_of(self)).items():
            if getattr(provider, name) != value:
                corrected("megatron-bridge-router-normalization", _FAULT)
            setattr(provider, name, value)
        return provider

    return to_megatron_provider


_SYMPTOM = "Wrong logits for a Qwen3-MoE model with norm_topk_prob=False"

PATCHES = (
    Patch(
        id="mbridge-router-normalization",
        symptom=_SYMPTOM,
        when=MBRIDGE,
        kind="correction",
        actions=[wrap(f"{LLM_BRIDGE}._build_base_config", for_mbridge, confirm=mentions("extra_args"))],
    ),
    Patch(
        id="megatron-bridge-router-normalization",
        symptom=_SYMPTOM,
        when=megatron_bridge("<0.6"),
        kind="correction",
        actions=[wrap(f"{AUTO_BRIDGE}.to_megatron_provider", for_megatron_bridge, confirm=mentions("provider_bridge"))],
    ),
)
