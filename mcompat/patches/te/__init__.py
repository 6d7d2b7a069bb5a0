"""TransformerEngine, and FP8."""

FILES = ("names",)
