"""Timers."""

FILES = (
    "step_arguments",
    "old_module",
    "no_sync",
)
