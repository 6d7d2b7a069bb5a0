"""TransformerEngine's layer spec in plain torch."""

FILES = ("torch_layers", "missing")
