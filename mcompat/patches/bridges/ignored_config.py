"""The bridges drop values of the Hugging Face config, such as `rope_scaling`, `sliding_window` and `hidden_act`.

Megatron then computes another function than transformers or a rollout engine. A value that Megatron can express is now
carried over. One that it cannot is refused when the model is built, or, if it matters only to long sequences, when
such a sequence comes; `mcompat.allow_config_mismatch` lifts the refusal. A setting that the user makes afterwards
still wins. [The bridges' page](bridges.md#what-is-read-from-the-config) lists the fields.

It can go when the bridges honour or refuse these fields.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, has_parameter, mentions, wrap
from mcompat.patches.attention import latent_softmax_scale
from mcompat.patches.bridges._targets import (
    AUTO_BRIDGE,
    BRIDGE,
    LLM_BRIDGE,
    MBRIDGE,
    MEGATRON_BRIDGE,
    megatron_bridge,
)


def for_mbridge(original: Function) -> Function:
    def _build_base_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.bridges.impl.carrying import carry

        config = original(self, *args, **kwargs)
        carry(self.hf_config, [config], "mbridge", self.extra_args)
        return config

    return _build_base_config


def read_rope_again(original: Function) -> Function:
    """mbridge reads the rope fields only now, and users change them up to here."""

    def get_model(self: Any, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.bridges.impl.carrying import carry, drop_absent_prediction_layers

        if (path := args[0] if args else kwargs.get("weight_path")) and "mtp_num_layers" not in self.extra_args:
            drop_absent_prediction_layers(
                self.hf_config, self.config, lambda: self._get_safetensor_io(path).load_hf_weight_names()
            )
        carry(self.hf_config, [self.config], "mbridge", self.extra_args, only="rope_scaling")
        return original(self, *args, **kwargs)

    return get_model


def for_megatron_bridge(original: Function) -> Function:
    def make_settings(self: Any, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.bridges.impl.carrying import carry, drop_absent_prediction_layers, readable
        from mcompat.patches.bridges.impl.hf_config import config_of

        with readable(config_of(self)):
            made = original(self, *args, **kwargs)
        parts = (getattr(made, name, None) for name in ("transformer", "language_provider"))
        carry(config_of(self), [made, *filter(None, parts)], "megatron-bridge")
        loads_own = original.__name__ == "to_megatron_provider" and args in ((), (True,)) and not kwargs.get("hf_path")
        if loads_own and kwargs.get("load_weights", True) and not getattr(made, "mtp_hybrid_override_pattern", None):
            drop_absent_prediction_layers(config_of(self), made, lambda: self.hf_pretrained.state.keys())
        return made

    return make_settings


def hold_to_config(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> Any:
        config = args[0] if args else kwargs.get("config")
        if (notes := getattr(config, "_mcompat_notes", None)) is None:
            return original(self, *args, **kwargs)
        from mcompat.patches.bridges.impl.carrying import prepare, watch

        prepare(config, args[1] if args[1:] else kwargs.get("transformer_layer_spec"), notes)
        original(self, *args, **{**kwargs, **notes["arguments"]})
        return watch(self, notes)

    return __init__


def scale_as_transformers(original: Function) -> Function:
    """Before 0.14 the softmax scale comes from `mscale`. Megatron's own models keep that."""
    by_all_dim = latent_softmax_scale.scale_by_all_dim(original)

    def __init__(self: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        if not getattr(config, "_mcompat_notes", {}).get("latent_yarn"):
            return original(self, config, *args, **kwargs)
        if config.mscale != config.mscale_all_dim and config.rotary_scaling_factor > 1:
            corrected("mbridge-ignored-config", "the attention's scale would not follow the config's mscale_all_dim")
        return by_all_dim(self, config, *args, **kwargs)

    return __init__


_MODEL = wrap(
    "megatron.core.models.gpt.gpt_model:GPTModel.__init__",
    hold_to_config,
    confirm=has_parameter("transformer_layer_spec"),
)
_SYMPTOM = "Wrong logits, and no message, for a model with YaRN or a sliding window"

PATCHES = (
    Patch(
        id="mbridge-ignored-config",
        symptom=_SYMPTOM,
        when=MBRIDGE,
        kind="correction",
        actions=[
            wrap(f"{LLM_BRIDGE}._build_base_config", for_mbridge, confirm=mentions("extra_args")),
            wrap(f"{BRIDGE}.get_model", read_rope_again, confirm=mentions("_model_provider")),
            wrap(
                f"{latent_softmax_scale.MODULE}:MultiLatentAttention.__init__",
                scale_as_transformers,
                confirm=mentions("_yarn_get_mscale"),
                when={"megatron-core": "<0.14"},
            ),
            _MODEL,
        ],
    ),
    Patch(
        id="megatron-bridge-ignored-config",
        symptom=_SYMPTOM,
        when=MEGATRON_BRIDGE,
        kind="correction",
        actions=[
            wrap(f"{AUTO_BRIDGE}.to_megatron_provider", for_megatron_bridge, confirm=mentions("provider_bridge")),
            wrap(
                f"{AUTO_BRIDGE}.get_model_config",
                for_megatron_bridge,
                confirm=mentions("hf_config_to_model_config"),
                when=megatron_bridge(">=0.8"),
            ),
            _MODEL,
        ],
    ),
)
