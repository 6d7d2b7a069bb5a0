"""The bridges can drop a config's `rope_scaling`, `sliding_window` or `hidden_act` without a word.

Megatron then computes another function than transformers or a rollout engine. The numbers stay as they were, since a
window does not matter to short sequences and frameworks may set these up themselves afterwards, but there is now a
warning.

It can go when the bridges honour or refuse these fields.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, mentions, wrap
from mcompat.patches.bridges._targets import AUTO_BRIDGE, LLM_BRIDGE, MBRIDGE, MEGATRON_BRIDGE


def for_mbridge(original: Function) -> Function:
    from mcompat.patches.bridges.impl.ignored_fields import warn_of_ignored

    def _model_provider(self: Any, *args: Any, **kwargs: Any) -> Any:
        warn_of_ignored(self.hf_config, {**vars(self.config), **self._get_gptmodel_args()})
        return original(self, *args, **kwargs)

    return _model_provider


def for_megatron_bridge(original: Function) -> Function:
    from mcompat.patches.bridges.impl.hf_config import config_of
    from mcompat.patches.bridges.impl.ignored_fields import warn_of_ignored

    def to_megatron_provider(self: Any, *args: Any, **kwargs: Any) -> Any:
        provider = original(self, *args, **kwargs)
        warn_of_ignored(config_of(self), vars(provider))
        return provider

    return to_megatron_provider


PATCHES = tuple(
    Patch(
        id=f"{next(iter(bridge))}-ignored-config",
        symptom="Wrong logits, and no message, for a model with YaRN or a sliding window",
        when=bridge,
        kind="correction",
        actions=[wrap(target, make, confirm=mentions(name))],
    )
    for bridge, target, make, name in (
        (MBRIDGE, f"{LLM_BRIDGE}._model_provider", for_mbridge, "_get_gptmodel_args"),
        (MEGATRON_BRIDGE, f"{AUTO_BRIDGE}.to_megatron_provider", for_megatron_bridge, "provider_bridge"),
    )
)
