"""TransformerEngine, and FP8."""

FILES = (
    "names",
    "fused_rope",
    "last_padding",
    "precision_aware",
    "low_precision",
)
