"""`GPTModel`."""

FILES = (
    "model_type",
    "hybrid",
    "embedding_init",
    "loss_mask",
    "padding_mask",
    "own_output_layer",
    "unused_keywords",
    "fresh_value_head",
    "own_layer_constructor",
)
