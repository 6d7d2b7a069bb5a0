"""`TransformerConfig`, and the fields that other releases' configs have."""

FILES = (
    "transformer_fields",
    "picklable",
    "as_json",
    "tell",
    "assigned",
)
