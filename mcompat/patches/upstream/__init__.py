"""Upstream bugs, and opt-in alignments of numbers."""
