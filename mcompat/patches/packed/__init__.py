"""Packed sequences and context parallelism in the local attention."""
