"""Bundles of process groups, under each name that a release has given them."""
