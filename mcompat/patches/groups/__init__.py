"""Bundles of process groups."""
