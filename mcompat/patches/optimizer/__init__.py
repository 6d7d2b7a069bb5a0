FILES: tuple[str, ...] = ("factory_keywords", "conditions", "overrides")
