"""megatron-bridge and mbridge."""

FILES = (
    "optional_imports",
    "mbridge_strict_loading",
    "mbridge_tied_embeddings",
    "mbridge_local_layers",  # after strict loading, which has to see the translated names
    "mbridge_llama_scaling",
    "mbridge_shared_expert_gate",
    "strict_loading",
    "load_arguments",
    "local_layers",
    "tied_critic",
    "rope_theta",
    "head_dim",
    "router_normalization",
    "ignored_config",
    "qwen3_vl_local_layers",
    "qwen3_vl_vision_output",
    "qwen3_vl_merger",
    "own_windows",
    "qwen3_vl_rotary",
    "qwen3_vl_loss_mask",
)
