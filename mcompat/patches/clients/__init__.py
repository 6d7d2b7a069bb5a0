FILES = (
    "training_arguments",
    "training_flags",
    "vocab_padding",
    "star_imports",
    "latent_without_te",
    "recompute_names",
)
