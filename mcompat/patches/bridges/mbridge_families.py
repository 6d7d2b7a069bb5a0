"""mbridge raises on valid models of several families.

- DeepSeek-V3 is always read as an FP8 checkpoint, which takes bf16, an index, triton and a GPU. One that is not
  quantized is now read like any other.
- From core 0.19, DeepSeek-V3 without a `q_lora_rank` gets a norm on its queries that it does not have.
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


def without_query_norm(original: Function) -> Function:
    def _resolve_qk_norm_config(self: Any, submodules: Any) -> Any:
        from megatron.core.transformer.identity_op import IdentityOp

        # Megatron's own models may want that norm, so this is only for a config that came from transformers.
        if self.config.q_lora_rank is not None or not getattr(self.config, "_mcompat_notes", {}).get("latent"):
            return original(self, submodules)
        with attribute(self.config, "q_lora_rank", 1):  # the keys and values are built as they are with one
            classes = original(self, submodules)
        unused = dict.fromkeys(("linear_q_up_proj", "q_layernorm"), IdentityOp)
        return {**classes, **unused, "linear_q_proj": submodules.linear_q_proj}

    return _resolve_qk_norm_config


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
        wrap(
            "megatron.core.transformer.multi_latent_attention:MLASelfAttention._resolve_qk_norm_config",
            without_query_norm,
            confirm=mentions("QKNormConfigResolver"),
            when={"megatron-core": ">=0.19"},
        ),
        wrap(f"{_CALLBACKS}:freeze_moe_router", spare_absent_parameters, needed=_MISSES_WRAPPERS),
        wrap(f"{_CALLBACKS}:freeze_moe_router", in_the_language_model, needed=_MISSES_WRAPPERS),
        wrap(f"{_CALLBACKS}:make_value_model", in_the_language_model, needed=_MISSES_WRAPPERS),
    ],
)
