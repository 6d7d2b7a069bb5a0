"""The optimizer factory and its parameter groups."""
