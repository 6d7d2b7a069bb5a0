"""What the patches of `megatron.training` install."""
