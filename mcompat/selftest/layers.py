"""Which layers the selftest's models are built from. A rank chooses once, before its first stage."""

from __future__ import annotations

from typing import Any

import torch

from mcompat import _settings
from mcompat._api import backend_in_use
from mcompat.versions import installed

TE = "transformer-engine"

_chosen = ["local"]


def choose(asked: str) -> str:
    """Call it with the patches on: the CPU device hides TransformerEngine."""
    _chosen[0] = asked if asked != "auto" else "te" if installed(TE) or _settings.read("MCOMPAT_BACKEND") else "local"
    return _chosen[0]


def spec(config: Any) -> Any:
    from megatron.core.models.gpt import gpt_layer_specs

    if _chosen[0] == "local":
        return gpt_layer_specs.get_gpt_layer_local_spec(num_experts=config.num_moe_experts)
    return gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(config.num_moe_experts, moe_grouped_gemm=True)


def are_transformer_engines() -> bool:
    if _chosen[0] == "local":
        return False
    from megatron.core.extensions.transformer_engine import TEDotProductAttention

    return any(base.__module__.startswith("transformer_engine.") for base in TEDotProductAttention.__mro__)


def describe() -> dict[str, str]:
    from megatron.core.optimizer import Adam

    te = installed(TE)
    if te and are_transformer_engines():
        layers = f"TransformerEngine {te.version}"
    else:
        layers = "Megatron's local layers" if _chosen[0] == "local" else "TransformerEngine's spec in plain torch"
    optimizer = f"{Adam.__module__.partition('.')[0]}'s {Adam.__name__}"
    return {"layers": layers, "optimizer": optimizer, "backend": backend_in_use() or "none"}


def attend_in_fp16(packed: bool) -> bool:
    """TransformerEngine has no fp32 kernel for packed batches or for context parallelism."""
    from megatron.core import parallel_state

    return (packed or parallel_state.get_context_parallel_world_size() > 1) and are_transformer_engines()


def round_attention(model: Any) -> None:
    """Round the core attention's inputs where it needs that. All else stays in fp32, where a small fault shows."""

    def to_fp16(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
        if args[0].dtype == torch.float32 and attend_in_fp16(kwargs.get("packed_seq_params") is not None):
            return (*(tensor.half() for tensor in args[:3]), *args[3:]), kwargs
        return None

    for layer in model.decoder.layers if are_transformer_engines() else ():
        layer.self_attention.core_attention.register_forward_pre_hook(to_fp16, with_kwargs=True)
        layer.self_attention.core_attention.register_forward_hook(lambda _, __, out: out.to(model.config.params_dtype))
