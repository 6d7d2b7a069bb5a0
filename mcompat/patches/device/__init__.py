FILES: tuple[str, ...] = ("cpu",)
