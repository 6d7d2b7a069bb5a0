"""Inference contexts and engines."""

FILES = (
    "unified_memory",
    "memory_saver",
    "engine_names",
    "context",
    "last_token",
    "mode",
    "wrappers",
    "sampling",
    "static_engine",
    "without_tqdm",
    "dynamic_engine",
    "dynamic_keywords",
)
