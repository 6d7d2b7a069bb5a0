"""Compare a Hugging Face config with the settings that a bridge made of it."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from mcompat.errors import MCompatWarning
from mcompat.patches.bridges.impl.hf_config import rope_type

# The bridges of other families build these features by means that the settings do not show.
_FAMILIES = ("deepseek_v3", "llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")


def _ignores_scaling(config: Any, settings: Mapping[str, Any]) -> bool:
    scaling = getattr(config, "rope_scaling", None) or {}
    kind, length = rope_type(scaling), "original_max_position_embeddings"
    if kind == "default" or (kind, config.model_type) == ("llama3", "llama"):
        return False
    if settings.get("multi_latent_attention"):
        return length in scaling and settings.get(length, scaling[length]) != scaling[length]
    return settings.get("position_embedding_type") == "rope" and not settings.get("seq_len_interpolation_factor")


def _ignores_window(config: Any, settings: Mapping[str, Any]) -> bool:
    window = getattr(config, "sliding_window", None)
    if not window or window >= config.max_position_embeddings or not getattr(config, "use_sliding_window", True):
        return False
    layers = getattr(config, "layer_types", None)
    return (not layers or "sliding_attention" in layers) and settings.get("window_size") is None


def _ignores_activation(config: Any, settings: Mapping[str, Any]) -> bool:
    used = getattr(settings.get("activation_func"), "__name__", None)
    return used == "silu" and config.hidden_act not in ("silu", "swish")


_CHECKS = {"rope_scaling": _ignores_scaling, "sliding_window": _ignores_window, "hidden_act": _ignores_activation}


def warn_of_ignored(config: Any, settings: Mapping[str, Any]) -> None:
    if getattr(config, "model_type", None) not in _FAMILIES:
        return
    for field, is_ignored in _CHECKS.items():
        if is_ignored(config, settings):
            message = f"The bridge ignores {field}={getattr(config, field)!r}: logits can differ from transformers'."
            warnings.warn(message, MCompatWarning, stacklevel=3)
