"""Routers, experts and their losses."""

FILES = (
    "without_triton",
    "helpers",
    "router_dtype",
    "shared_expert_gate",
    "router_keywords",
    "router_without_te",
    "expert_width",
    "expert_bias_mask",
    "loss_scale",
    "scores",
    "expert_gradients",
    "roomy_capacity",
    "half_precision",
    "padding_mask_stages",
    "global_loss",
    "dispatch_order",
    "scale_shape",
)
