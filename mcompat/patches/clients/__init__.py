FILES = ("training_arguments", "training_flags", "star_imports", "latent_without_te", "recompute_names")
