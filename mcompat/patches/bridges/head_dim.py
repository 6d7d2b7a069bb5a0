"""megatron-bridge 0.2 ignores `head_dim`: Qwen3 gets 128, and other families the hidden size over the heads.

The provider now gets the config's value as `kv_channels`. Multi-latent attention, where `head_dim` means something
else, is left alone.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, wrap
from mcompat.patches.bridges._targets import AUTO_BRIDGE, megatron_bridge


def copy_head_dim(original: Function) -> Function:
    from mcompat.patches.bridges.impl.hf_config import config_of, text_config

    def to_megatron_provider(self: Any, *args: Any, **kwargs: Any) -> Any:
        provider = original(self, *args, **kwargs)
        head_dim = getattr(text_config(config_of(self)), "head_dim", None)
        if head_dim and not provider.multi_latent_attention:
            if (built := provider.kv_channels or provider.hidden_size // provider.num_attention_heads) != head_dim:
                corrected(PATCH.id, f"attention heads would be {built} wide, and not the config's {head_dim}")
            provider.kv_channels = head_dim
        return provider

    return to_megatron_provider


PATCH = Patch(
    id="megatron-bridge-head-dim",
    symptom="RuntimeError: shape is invalid for input of size, while loading linear_qkv",
    when=megatron_bridge("<0.3"),
    kind="correction",
    actions=[wrap(f"{AUTO_BRIDGE}.to_megatron_provider", copy_head_dim, confirm=mentions("provider_bridge"))],
)
