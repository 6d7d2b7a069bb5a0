"""The CPU device: what `MCOMPAT_DEVICE=cpu` puts in place of CUDA."""
