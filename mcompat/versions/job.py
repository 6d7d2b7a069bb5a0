"""A job's layout and options, under the names of Megatron's configs, whether or not Megatron is installed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

SHORT = {
    "tp": "tensor_model_parallel_size",
    "cp": "context_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "vpp": "virtual_pipeline_model_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
    "dp": "data_parallel_size",
}
# Every option that the table of differences reads, with the value that Megatron gives it by default.
DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(SHORT.values(), 1),
    "expert_tensor_parallel_size": 0,  # as the model's
    "sequence_parallel": False,
    "batch_p2p_comm": True,
    "overlap_p2p_comm": False,
    "deallocate_pipeline_outputs": False,
    "micro_batch_size": 1,
    "rampup_batch_size": None,
    "calculate_per_token_loss": False,
    "perform_initialization": True,
    "gradient_accumulation_fusion": False,
    "bf16": False,
    "fp16": False,
    "fp8_dot_product_attention": False,
    "fp32_residual_connection": False,
    "apply_residual_connection_post_layernorm": False,
    "recompute_granularity": "",
    "softmax_type": "vanilla",
    "parallel_output": True,
    "cross_entropy_loss_fusion": False,
    "cross_entropy_fusion_impl": "native",
    "label_smoothing": 0.0,
    "tokenizer_type": "",
    "position_embedding_type": "rope",
    "experimental_attention_variant": "",
    "multi_latent_attention": False,
    "rotary_scaling_factor": 40.0,
    "mscale": None,
    "mscale_all_dim": None,
    "mtp_num_layers": 0,
    "num_moe_experts": 0,
    "moe_router_topk": 2,
    "moe_router_group_topk": 0,
    "moe_router_load_balancing_type": None,
    "moe_aux_loss_coeff": None,
    "moe_z_loss_coeff": 0.0,
    "moe_router_score_function": "softmax",
    "moe_router_dtype": "",
    "moe_router_enable_expert_bias": False,
    "moe_expert_capacity_factor": 0.0,
    "moe_token_dropping": False,
    "optimizer": "adam",
    "muon_tp_mode": "",
    "use_precision_aware_optimizer": False,
    "overlap_grad_reduce": False,
    "num_distributed_optimizer_instances": 1,
    # What the model is called with:
    "padding_mask": False,
    "packed": False,
    "labels": True,
}


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


class Job:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options

    def __getattr__(self, name: str) -> Any:
        name = SHORT.get(name, name)
        value = self._options.get(name)
        return DEFAULTS[name] if value is None else value

    @property
    def balancing(self) -> set[str]:
        """The balancing losses that are in use."""
        kinds = _listed(self.moe_router_load_balancing_type or "aux_loss")
        weighted = zip(kinds, _listed(self.moe_aux_loss_coeff), strict=False)
        return {kind for kind, weight in weighted if self.num_moe_experts and weight and str(kind).endswith("aux_loss")}

    @property
    def router_losses(self) -> bool:
        return bool(self.balancing or (self.num_moe_experts and self.moe_z_loss_coeff))

    @property
    def own_expert_layout(self) -> bool:
        return bool(self.num_moe_experts) and self.etp not in (0, self.tp)

    @property
    def half_precision(self) -> bool:
        return bool(self.bf16 or self.fp16)
