"""For the Qwen families, the bridges can drop the config's `rope_scaling`, such as YaRN, without a word.

Megatron then computes with other rotary frequencies than transformers or a rollout engine. The numbers stay as they
were, since frameworks may set the scaling up themselves afterwards, but there is now a warning.

It can go when the bridges honour or refuse every kind of scaling.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from mcompat.engine import Function, Patch, always, wrap
from mcompat.errors import MCompatWarning
from mcompat.patches.bridges._targets import AUTO_BRIDGE, LLM_BRIDGE, MBRIDGE, MEGATRON_BRIDGE

_FAMILIES = ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe")


def _warn_if_dropped(config: Any, settings: Mapping[str, Any]) -> None:
    from mcompat.runtime.bridges.hf_config import rope_type

    if getattr(config, "model_type", None) not in _FAMILIES or rope_type(config.rope_scaling) == "default":
        return
    if settings.get("position_embedding_type") == "rope" and not settings.get("seq_len_interpolation_factor"):
        message = f"The bridge ignores rope_scaling={config.rope_scaling}: logits will differ from transformers'."
        warnings.warn(message, MCompatWarning, stacklevel=3)


def for_mbridge(original: Function) -> Function:
    def _get_gptmodel_args(self: Any) -> Any:
        arguments = original(self)
        _warn_if_dropped(self.hf_config, arguments)
        return arguments

    return _get_gptmodel_args


def for_megatron_bridge(original: Function) -> Function:
    from mcompat.runtime.bridges.hf_config import config_of

    def to_megatron_provider(self: Any, *args: Any, **kwargs: Any) -> Any:
        provider = original(self, *args, **kwargs)
        _warn_if_dropped(config_of(self), vars(provider))
        return provider

    return to_megatron_provider


PATCHES = tuple(
    Patch(
        id=f"{next(iter(bridge))}-ignored-rope-scaling",
        symptom="Wrong logits, and no message, for a Qwen model with YaRN",
        when=bridge,
        actions=[wrap(target, make, needed=always)],
    )
    for bridge, target, make in (
        (MBRIDGE, f"{LLM_BRIDGE}._get_gptmodel_args", for_mbridge),
        (MEGATRON_BRIDGE, f"{AUTO_BRIDGE}.to_megatron_provider", for_megatron_bridge),
    )
)
