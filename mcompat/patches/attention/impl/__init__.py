"""Packed sequences and context parallelism for Megatron's local attention."""
