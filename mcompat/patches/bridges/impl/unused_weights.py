"""Find the weights of a loaded layer that no parameter takes, such as a bias that the bridge did not build."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

from mcompat import weights as declarations

# Experts are left out: other ranks hold some, and bridges read them under other names than the stored ones.
_IN_LAYER = re.compile(r"(?P<layer>.*\.layers\.\d+\.)(?!.*\bexperts\.).*\.(?:weight|bias)")
# The bridges of other families may read a weight by means that their mappings do not show.
_FULLY_MAPPED = ("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")


def find(stored: Iterable[str], taken: Collection[str], read: Callable[[str], Any]) -> list[str]:
    """A bias of zeros is left out, since it changes nothing."""
    layers = {match["layer"] for match in map(_IN_LAYER.fullmatch, taken) if match}
    others = (_IN_LAYER.fullmatch(name) for name in stored if name not in taken)
    unused = [match[0] for match in others if match and match["layer"] in layers]
    return [name for name in unused if name.endswith(".weight") or read(name).any()]


def reject(names: Collection[str], checkpoint: object, config: Any) -> None:
    declarations.reject_unused(names, checkpoint, is_certain=getattr(config, "model_type", None) in _FULLY_MAPPED)
