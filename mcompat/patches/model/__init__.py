FILES: tuple[str, ...] = (
    "loss_mask",
    "padding_mask",
    "inference_context",
    "own_output_layer",
    "unused_keywords",
    "spec_normalization",
    "torch_norm",
    "router_without_te",
    "expert_width",
    "distributed_optimizer_without_te",
    "fresh_value_head",
)
