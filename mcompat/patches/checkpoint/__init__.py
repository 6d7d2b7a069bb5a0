"""Saving and resuming."""

FILES = (
    "resiliency",
    "cached_metadata",
    "async_save",
    "save_strategy",
    "write_item",
    "numpy_product",
    "shape_records",
    "plan_validator",
    "index_class",
    "harmless_types",
    "embedded_common",
    "adam_step",
    "sgd_momentum",
    "bucket_padding",
    "bucket_ends",
    "mixed_dtypes",
    "gather_memory",
    "offloading",
    "fp8_state",
    "default_metadata",
    "remove_tensors",
    "content_metadata",
    "precision_aware",
    "optimizer_format",  # after content_metadata, whose keywords it uses
    "resume",
)
