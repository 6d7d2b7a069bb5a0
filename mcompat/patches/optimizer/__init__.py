FILES: tuple[str, ...] = ("factory_keywords", "conditions", "overrides", "twin_groups")
