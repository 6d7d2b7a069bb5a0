FILES: tuple[str, ...] = ("keywords",)
