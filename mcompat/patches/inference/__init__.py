"""Inference contexts and engines."""

FILES = (
    "unified_memory",
    "memory_saver",
    "engine_names",
    "context",
)
