"""Build one of megatron-bridge's adapters from a framework's settings."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from mcompat.engine.actions import load
from mcompat.errors import UsageError

_CLASSES = {
    "lora": "lora:LoRA",
    "vlm_lora": "lora:VLMLoRA",
    "canonical_lora": "canonical_lora:CanonicalLoRA",
    "dora": "dora:DoRA",
}


def create_peft(config: Mapping[str, Any], dtype: Any = None) -> Any:
    """Settings that the class has no field for are the framework's own, and are passed over as on 0.5."""
    from megatron.bridge.utils.activation_map import str_to_dtype

    kind, rank = config.get("type", "lora"), config.get("rank", config.get("dim", 0))
    if rank <= 0:
        return None
    if kind not in _CLASSES:
        raise UsageError(f"the adapter's type is one of {', '.join(_CLASSES)}, not {kind!r}")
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
