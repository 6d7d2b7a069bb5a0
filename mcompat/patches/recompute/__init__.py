"""Activation recomputation."""

FILES = (
    "names",
    "modules",
)
