"""Attention: packed sequences, context parallelism and latent attention."""

FILES = (
    "latent_without_te",
    "helpers",
    "window_layers",
    "latent_max_position",
    "packed_seq_fields",
    "packed",
    "context_parallel",
    "latent",
    "packed_latent",
    "packed_padding",
    "fused",
    "fused_rope",
    "latent_softmax_scale",
)
