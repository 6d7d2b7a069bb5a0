"""mbridge raises on valid models of several families.

- DeepSeek-V3 is always read as an FP8 checkpoint, which takes bf16, an index, triton and a GPU. One that is not
  quantized is now read like any other.
- `freeze_moe_router` fails on a router or a shared expert whose bias or gate is None.
- `freeze_moe_router` and `make_value_model` miss the language model inside a vision-language model.

It can go when mbridge's wheel has these fixes.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from mcompat.engine import Function, Patch, mentions, not_, wrap
from mcompat.patches._shadow import attribute
from mcompat.patches.bridges._targets import MBRIDGE

_CALLBACKS = "mbridge.utils.post_creation_callbacks"
_DEEPSEEK = "mbridge.models.deepseek_v3:DeepseekV3Bridge"


def read_plain_weights(original: Function) -> Function:
    def _get_safetensor_io(self: Any, weights_path: str) -> Any:
        from mbridge.core.safetensor_io import SafeTensorIO

        plain = SafeTensorIO(self._get_actual_hf_path(weights_path))
        is_quantized = any(name.endswith("_scale_inv") for name in plain.load_hf_weight_names())
        return original(self, weights_path) if is_quantized else plain

    return _get_safetensor_io


def in_the_language_model(original: Function) -> Function:
    def callback(model: Any, *args: Any, **kwargs: Any) -> Any:
        return original(getattr(model, "language_model", model), *args, **kwargs)

    return callback


def spare_absent_parameters(original: Function) -> Function:
    import torch

    def freeze_moe_router(model: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as shadows:
            for module in model.modules():
                for name in ("bias", "gate_weight", "gate_bias"):
                    if getattr(module, name, True) is None:
                        shadows.enter_context(attribute(module, name, torch.empty(0)))
            return original(model, *args, **kwargs)

    return freeze_moe_router


_MISSES_WRAPPERS = not_(mentions("unwrap_language_model"))

PATCH = Patch(
    id="mbridge-families",
    symptom="TypeError: 'NotImplementedType' object is not callable",
    when=MBRIDGE,
    actions=[
        wrap(f"{_DEEPSEEK}._get_safetensor_io", read_plain_weights, confirm=mentions("DequantFP8SafeTensorIO")),
        wrap(f"{_CALLBACKS}:freeze_moe_router", spare_absent_parameters, needed=_MISSES_WRAPPERS),
        wrap(f"{_CALLBACKS}:freeze_moe_router", in_the_language_model, needed=_MISSES_WRAPPERS),
        wrap(f"{_CALLBACKS}:make_value_model", in_the_language_model, needed=_MISSES_WRAPPERS),
    ],
)
