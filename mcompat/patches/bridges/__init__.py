"""mbridge and megatron-bridge."""
