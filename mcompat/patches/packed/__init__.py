FILES: tuple[str, ...] = ("attention", "context_parallel", "latent", "fused", "fused_rope")
