FILES: tuple[str, ...] = ("step_arguments", "old_module", "no_sync")
