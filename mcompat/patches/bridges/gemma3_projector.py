"""megatron-bridge gives Gemma 3's projector the sizes and the epsilon of the released models. It now gets the config's.

It can go when the bridge reads them.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, wrap
from mcompat.patches.bridges._targets import MODELS, megatron_bridge


def size_projector(original: Function) -> Function:
    def provider_bridge(*args: Any, **kwargs: Any) -> Any:
        provider = original(*args, **kwargs)
        projector, tower = provider.vision_projector_config, provider.vision_config
        if projector.layernorm_epsilon != tower.layer_norm_eps:
            corrected(PATCH.id, f"the projector's norm would ignore layer_norm_eps={tower.layer_norm_eps}")
        projector.image_size, projector.patch_dim = tower.image_size, tower.patch_size
        projector.tokens_per_image, projector.layernorm_epsilon = provider.mm_tokens_per_image, tower.layer_norm_eps
        return provider

    return provider_bridge


PATCH = Patch(
    id="megatron-bridge-gemma3-projector",
    symptom="RuntimeError: shape '[2, 1152, 64, 64]' is invalid for input of size",
    when=megatron_bridge(">=0.3"),
    kind="correction",
    actions=[
        wrap(
            f"{MODELS}.gemma_vl.gemma3_vl_bridge:Gemma3VLBridge.provider_bridge",
            size_projector,
            confirm=mentions("vision_projector_config"),
        ),
    ],
)
