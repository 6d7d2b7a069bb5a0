"""Names that this folder's patches share."""

import sys
from types import ModuleType

EXTENSION = "megatron.core.extensions.transformer_engine"
REPLACEMENTS = "megatron.core.transformer.heterogeneous.linear_replacements"
SPECS = "megatron.core.models.gpt.gpt_layer_specs"


def is_served() -> bool:
    """Whether Megatron's wrappers have been built on the torch backend, which gives their module a class of its own."""
    return EXTENSION in sys.modules and type(sys.modules[EXTENSION]) is not ModuleType
