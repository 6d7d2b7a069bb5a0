# The order matters for mbridge's loads: local names are translated first, and the strict check sees the result.
FILES: tuple[str, ...] = (
    "optional_imports",
    "mbridge_strict_loading",
    "mbridge_tied_embeddings",
    "mbridge_local_layers",
    "mbridge_llama_scaling",
    "strict_loading",
    "load_arguments",
    "local_layers",
    "tied_critic",
    "rope_theta",
    "head_dim",
    "qwen3_vl_local_layers",
    "qwen3_vl_rotary",
    "qwen3_vl_loss_mask",
)
