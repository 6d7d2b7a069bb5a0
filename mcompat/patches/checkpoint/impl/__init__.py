"""Saving and resuming across releases."""
