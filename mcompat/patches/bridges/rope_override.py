"""Under transformers 5, `from_hf_pretrained(path, rope_scaling=...)` loses the model's `rope_theta`.

transformers 5 keeps both in one dictionary, which the argument replaces. The model's base and its rotated share of the
head now stay, unless the argument has its own.

It can go when the bridge merges the argument into the stored dictionary before it reads the config.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, wrap
from mcompat.patches.bridges._targets import AUTO_BRIDGE, MEGATRON_BRIDGE


def keep_the_base(original: Function) -> Function:
    def from_hf_pretrained(cls: Any, path: Any, **kwargs: Any) -> Any:
        if isinstance(scaling := kwargs.get("rope_scaling"), dict):
            from transformers import AutoConfig

            options = {name: value for name, value in kwargs.items() if name != "rope_scaling"}
            stored = getattr(AutoConfig.from_pretrained(path, **options), "rope_parameters", None) or {}
            if lost := {"rope_theta", "partial_rotary_factor"} & (stored.keys() - scaling.keys()):
                corrected(PATCH.id, "the rope_scaling argument would take the place of the model's rope_theta")
                kwargs["rope_scaling"] = {**scaling, **{name: stored[name] for name in lost}}
        return original(cls, path, **kwargs)

    return from_hf_pretrained


PATCH = Patch(
    id="megatron-bridge-rope-override",
    symptom="Wrong logits under transformers 5 after from_hf_pretrained(path, rope_scaling=...)",
    when=MEGATRON_BRIDGE,
    kind="correction",
    actions=[wrap(f"{AUTO_BRIDGE}.from_hf_pretrained", keep_the_base, confirm=mentions("_validate_config"))],
)
