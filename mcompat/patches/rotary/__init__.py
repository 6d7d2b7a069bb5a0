FILES: tuple[str, ...] = ("keywords", "helper_group", "latent_default")
