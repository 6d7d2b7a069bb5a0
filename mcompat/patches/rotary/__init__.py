"""Rotary position embeddings."""

FILES = (
    "keywords",
    "helper_group",
    "latent_default",
)
