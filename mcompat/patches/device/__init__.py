"""The device that Megatron runs on."""

FILES = ("cpu",)
