"""Optimizers and their parameter groups."""

FILES = (
    "fields",
    "distributed_without_te",
    "factory_keywords",
    "conditions",
    "overrides",
    "twin_groups",
    "offload_fp32",
    "dense_stage",
)
