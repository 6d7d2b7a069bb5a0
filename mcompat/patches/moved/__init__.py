"""Names and arguments that were added, moved or removed."""
