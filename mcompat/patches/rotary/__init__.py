"""Rotary position embeddings."""

FILES = (
    "keywords",
    "packed_tables",
    "fused_options",
    "packed_multimodal",
    "helper_group",
    "latent_default",
    "fused_latent_backward",
)
