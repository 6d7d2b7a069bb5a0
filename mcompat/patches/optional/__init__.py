FILES: tuple[str, ...] = ()
