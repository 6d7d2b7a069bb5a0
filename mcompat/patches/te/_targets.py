"""Names that this folder's patches share."""

from types import ModuleType

EXTENSION = "megatron.core.extensions.transformer_engine"


def is_real(extension: ModuleType) -> bool:
    """Whether Megatron's wrappers are built on TransformerEngine, which may be installed and hidden."""
    base = getattr(getattr(extension, "TEGroupedLinear", None), "__base__", None)
    return isinstance(base, type) and base.__module__.startswith("transformer_engine.")
