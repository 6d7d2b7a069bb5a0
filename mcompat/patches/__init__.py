"""Patch declarations, one file for each drift. They import neither torch nor Megatron at the top."""
