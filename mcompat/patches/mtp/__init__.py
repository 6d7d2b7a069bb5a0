"""Multi-token prediction."""

FILES = (
    "names",
    "roll_tensor",
    "shifts",  # before without_labels, which skips the block where it cannot matter
    "empty_mask",
    "loss_weights",
    "recompute",
    "gather",
    "without_labels",
    "without_te",
    "default_weight",
    "padding_mask",
    "unused_output_weight",
    "position_copy",
    "loss_tracker",
)
