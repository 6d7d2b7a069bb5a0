FILES: tuple[str, ...] = (
    "write_item",
    "numpy_product",
    "shape_records",
    "plan_validator",
    "index_class",
    "harmless_types",
    "embedded_common",
    "adam_step",
    "bucket_padding",
    "mixed_dtypes",
    "content_metadata",
    "optimizer_format",  # after content_metadata, whose keywords it uses
    "resume",
)
