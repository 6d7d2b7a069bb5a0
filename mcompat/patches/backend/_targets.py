"""Names that this folder's patches share."""

EXTENSION = "megatron.core.extensions.transformer_engine"
SPECS = "megatron.core.models.gpt.gpt_layer_specs"
