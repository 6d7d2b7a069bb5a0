"""Megatron's distributed checkpoints as files: read, described and rewritten without torch or Megatron."""
