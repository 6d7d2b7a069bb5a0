"""Build one of megatron-bridge's adapters from a framework's settings."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from mcompat.engine import refuse
from mcompat.engine.actions import load
from mcompat.errors import UsageError
from mcompat.versions.table import MEGATRON_BRIDGE

_CLASSES = {
    "lora": "lora:LoRA",
    "vlm_lora": "lora:VLMLoRA",
    "canonical_lora": "canonical_lora:CanonicalLoRA",
    "dora": "dora:DoRA",
}
# Fields that start in 0.5, at the value that asks for what 0.4 does.
_NEUTRAL = {"normalize_moe_lora": False, "share_expert_adapters": True}


def create_peft(config: Mapping[str, Any], dtype: Any = None) -> Any:
    """Settings that no release has a field for are the framework's own, and are passed over as on 0.5."""
    from megatron.bridge.utils.activation_map import str_to_dtype

    kind, rank = config.get("type", "lora"), config.get("rank", config.get("dim", 0))
    if rank <= 0:
        return None
    if kind not in _CLASSES:
        raise UsageError(f"the adapter's type is one of {', '.join(_CLASSES)}, not {kind!r}")
    for name, neutral in _NEUTRAL.items():
        if bool(config.get(name, neutral)) != neutral:
            refuse(f"{name}={config[name]!r}", since="0.5", package=MEGATRON_BRIDGE)
    cls = load(f"megatron.bridge.peft.{_CLASSES[kind]}")
    dtype = config.get("lora_dtype", config.get("dtype") or dtype)
    settings = {**config, "dim": rank, "lora_dtype": dtype and str_to_dtype(str(dtype).lower())}
    return cls(**{f.name: settings[f.name] for f in dataclasses.fields(cls) if f.init and f.name in settings})


def create_peft_hook(peft: Any, training: bool = True) -> Callable[[Any], Any]:
    def adapt(model: Any) -> Any:
        adapted = peft(model, training=training)
        peft.set_params_to_save(adapted)
        return adapted

    return adapt
