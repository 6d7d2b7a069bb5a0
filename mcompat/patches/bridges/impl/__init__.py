"""What the patches of megatron-bridge and mbridge install."""
