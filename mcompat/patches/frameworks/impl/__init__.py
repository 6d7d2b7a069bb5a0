"""What this subject's patches install. Loaded on use."""
