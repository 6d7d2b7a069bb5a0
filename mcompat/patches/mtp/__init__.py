"""Multi-token prediction."""

FILES = (
    "names",
    "roll_tensor",
    "local_attention",  # before without_labels, which skips the block where it cannot matter
    "gather",
    "without_labels",
    "without_te",
)
