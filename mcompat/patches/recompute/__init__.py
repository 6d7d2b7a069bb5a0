"""Activation recomputation."""

FILES = (
    "names",
    "modules",
    "uneven_chunks",
    "without_te",
    "frozen_input",
)
