"""`GPTModel`."""

FILES = (
    "model_type",
    "loss_mask",
    "padding_mask",
    "own_output_layer",
    "unused_keywords",
    "fresh_value_head",
)
