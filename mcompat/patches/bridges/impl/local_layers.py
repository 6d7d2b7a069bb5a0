"""Megatron's own layers, in the place of the TransformerEngine layers that the bridges ask for."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType

from mcompat import _settings
from mcompat.patches.backend._targets import is_served
from mcompat.patches.bridges.impl.stand_ins import needs
from mcompat.patches.bridges.impl.window_attention import WindowAttention

_TE_FEATURES = (
    *("fp8", "fp4", "tp_comm_overlap", "cpu_offloading", "use_te_activation_func"),
    *("use_transformer_engine_full_layer_spec", "use_transformer_engine_op_fuser"),
)


def takes_backend(settings: Mapping[str, Any]) -> bool:
    """Whether a model with this config gets the torch backend's layers.

    Unless that is asked for, only the models that the local layers cannot hold do: the others keep their names.
    """
    lacks_local = settings.get("layernorm_zero_centered_gamma") or settings.get("softmax_type", "vanilla") != "vanilla"
    return is_served() and bool(lacks_local or _settings.read("MCOMPAT_BACKEND"))


class CausalAttention(WindowAttention):
    """Stays causal whatever mask it is given.

    TransformerEngine ignores the mask of a causal layer, so the bridges and their callers pass padding masks of any
    shape and polarity. Megatron's attention would use such a mask instead of the causal one.
    """

    def forward(self, query: Any, key: Any, value: Any, attention_mask: Any, *args: Any, **kwargs: Any) -> Any:
        if attention_mask is not None and self.attn_mask_type == AttnMaskType.causal and len(query) == len(key):
            packed = kwargs.get("packed_seq_params") is not None
            attention_mask = None if packed else _if_causal(attention_mask, len(query))
        return super().forward(query, key, value, attention_mask, *args, **kwargs)


def _if_causal(mask: Any, length: int) -> Any:
    """`mask` if it is in Megatron's convention, with True over the future; otherwise the plain causal mask."""
    if mask.dtype != torch.bool or mask.dim() != 4 or mask.shape[2:] != (length, length):
        return None
    future = torch.ones(length, length, dtype=torch.bool, device=mask.device).triu(1)
    return torch.where((mask | ~future).all() & ~mask.all(), mask, future)


def keep_causal(spec: Any) -> Any:
    for layer in getattr(spec, "layer_specs", [spec]):
        attention = layer.submodules.self_attention.submodules
        if getattr(attention, "core_attention", None) is DotProductAttention:
            attention.core_attention = CausalAttention
    return spec


def layer_spec(normalization: str, num_experts: int | None, qk_layernorm: bool) -> Any:
    # Without TransformerEngine, grouped experts are one fused tensor that no bridge can map.
    spec = gpt_layer_specs.get_gpt_layer_local_spec(
        num_experts=num_experts, moe_grouped_gemm=False, qk_layernorm=qk_layernorm, normalization=normalization
    )
    return keep_causal(spec)


def block_spec(config: Any, vp_stage: int | None = None, pp_rank: int | None = None, **arguments: Any) -> Any:
    arguments.update({name: n for name, n in (("vp_stage", vp_stage), ("pp_rank", pp_rank)) if n is not None})
    if takes_backend(vars(config)):
        return gpt_layer_specs.get_gpt_decoder_block_spec(config, **{**arguments, "use_transformer_engine": True})
    config.moe_grouped_gemm = False
    arguments.update(use_transformer_engine=False, normalization=config.normalization)
    return keep_causal(gpt_layer_specs.get_gpt_decoder_block_spec(config, **arguments))


def _lacks(module: str) -> bool:
    return importlib.util.find_spec(module) is None


def unfused(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The changes to a config that turn off the fused kernels which are not installed. Refuses what is no fusion."""
    if takes_backend(settings):
        return {"masked_softmax_fusion": False} if _lacks("scaled_masked_softmax_cuda") else {}
    for feature in _TE_FEATURES:
        if settings.get(feature):
            needs(f"{feature}={settings[feature]!r}")
    absent = {
        "apply_rope_fusion": is_served() or getattr(rope_utils, "fused_apply_rotary_pos_emb", None) is None,
        "gradient_accumulation_fusion": _lacks("fused_weight_gradient_mlp_cuda"),
        "masked_softmax_fusion": _lacks("scaled_masked_softmax_cuda"),
        "moe_grouped_gemm": _lacks("grouped_gemm"),
        "moe_permute_fusion": True,
        "moe_router_fusion": True,
        "persist_layer_norm": _lacks("apex") or settings.get("normalization") == "RMSNorm",
    }
    changes: dict[str, Any] = {name: False for name, lacking in absent.items() if lacking and settings.get(name)}
    if settings.get("cross_entropy_fusion_impl") == "te":
        changes["cross_entropy_fusion_impl"] = "native"
    return changes


def mark_shards(model: Any) -> None:
    """Before 0.18 only initialisation marks a weight as a shard; the gradient norm counts one rank of the others."""
    for module in model.modules():
        if isinstance(module, tensor_parallel.RowParallelLinear):
            dimension = 1
        elif isinstance(module, (tensor_parallel.ColumnParallelLinear, tensor_parallel.VocabParallelEmbedding)):
            dimension = 0
        else:
            continue
        if module.weight is not None and not getattr(module.weight, "tensor_model_parallel", False):
            module.weight.tensor_model_parallel, module.weight.partition_dim = True, dimension
