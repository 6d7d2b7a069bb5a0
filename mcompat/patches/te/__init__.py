"""TransformerEngine, and FP8."""

FILES = (
    "names",
    "fused_rope",
    "precision_aware",
    "low_precision",
)
