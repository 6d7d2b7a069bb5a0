"""transformers 5 moved `rope_theta` into `rope_parameters`, where mbridge and megatron-bridge before 0.4 do not look.

mbridge and megatron-bridge 0.2 raise. 0.3 silently keeps a base of 10000. While the bridge reads the config, it now
has `rope_theta` and `rope_scaling` as in transformers 4; the config is left as it was. A `rope_theta` that the user
has set wins. Parameters that differ by layer type are refused.

The same goes for a config that transformers 5 wrote and transformers 4 reads, with a warning.

It can go when those releases are no longer supported.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, wrap
from mcompat.patches.bridges._targets import AUTO_BRIDGE, BRIDGE, MBRIDGE, MODEL_BRIDGE, megatron_bridge


def reading(find_config: Function) -> Callable[[Function], Function]:
    def make(original: Function) -> Function:
        from mcompat.patches.bridges.impl.hf_config import as_in_transformers_4

        def method(*args: Any, **kwargs: Any) -> Any:
            with as_in_transformers_4(find_config(*args, **kwargs)):
                return original(*args, **kwargs)

        return method

    return make


def for_provider(original: Function) -> Function:
    read = _argument(original)

    def hf_config_to_provider_kwargs(self: Any, hf_config: Any, *args: Any, **kwargs: Any) -> Any:
        fields = read(self, hf_config, *args, **kwargs)
        if not hasattr(hf_config, "rope_theta") and fields.get("rotary_base", 10000) != 10000:
            corrected("megatron-bridge-rope-theta", f"rope would have a base of 10000, not {fields['rotary_base']}")
        return fields

    return hf_config_to_provider_kwargs


_argument = reading(lambda self, hf_config, *args, **kwargs: hf_config)
reading_own_config = reading(lambda self, *args, **kwargs: self.hf_config)
_pretrained = reading(lambda self, *args, **kwargs: getattr(self.hf_pretrained, "config", self.hf_pretrained))

PATCHES = (
    Patch(
        id="mbridge-rope-theta",
        symptom="AttributeError: 'Qwen3Config' object has no attribute 'rope_theta'",
        when=MBRIDGE,
        kind="correction",
        actions=[
            wrap(f"{BRIDGE}.__init__", _argument, confirm=mentions("_build_config")),
            wrap(f"{BRIDGE}.set_extra_args", reading_own_config, confirm=mentions("_build_config")),
            wrap(f"{BRIDGE}.get_model", reading_own_config, confirm=mentions("_model_provider")),
        ],
    ),
    Patch(
        id="megatron-bridge-rope-theta",
        symptom="Wrong logits under transformers 5: the provider has rotary_base=10000",
        when=megatron_bridge("<0.4"),
        kind="correction",
        actions=[
            wrap(f"{AUTO_BRIDGE}.to_megatron_provider", _pretrained, confirm=mentions("provider_bridge")),
            wrap(
                f"{MODEL_BRIDGE}.hf_config_to_provider_kwargs",
                for_provider,
                confirm=mentions("rope_scaling"),
                when=megatron_bridge(">=0.3"),
            ),
        ],
    ),
)
