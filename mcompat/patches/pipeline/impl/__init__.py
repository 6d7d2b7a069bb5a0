"""Translate between explicit pipeline stages and the global ranks that older releases read."""
