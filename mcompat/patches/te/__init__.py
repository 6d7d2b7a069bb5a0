"""TransformerEngine, and FP8."""

FILES = (
    "names",
    "fused_rope",
    "last_padding",
    "precision_aware",
    "expert_scales",
    "attention_scales",
    "low_precision",
)
