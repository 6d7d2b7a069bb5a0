FILES: tuple[str, ...] = ("attention", "context_parallel", "latent", "fused")
