FILES = ("training_arguments", "star_imports", "latent_without_te", "recompute_names")
