"""Find the weights of a loaded layer that no parameter takes, such as a bias that the bridge did not build."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

from mcompat import weights as declarations

# Experts are left out: other ranks hold some, and bridges read them under other names than the stored ones.
_IN_LAYER = re.compile(r"(?P<layer>.*\.layers\.\d+\.)(?!.*\bexperts\.).*\.(?:weight|bias)")
# The bridges of other families may read a weight by means that their mappings do not show.
_FULLY_MAPPED = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "olmoe", "nemotron"),
    *("deepseek_v2", "deepseek_v3", "glm4_moe", "glm4_moe_lite", "gemma", "gemma2", "gemma3_text"),
)
_SAMPLED_ROWS = 256


def find(stored: Iterable[str], taken: Collection[str], read: Callable[[str], Any]) -> list[str]:
    """A bias of zeros is left out, since it changes nothing."""
    layers = {match["layer"] for match in map(_IN_LAYER.fullmatch, taken) if match}
    others = (_IN_LAYER.fullmatch(name) for name in stored if name not in taken)
    unused = [match[0] for match in others if match and match["layer"] in layers]
    return [name for name in unused if name.endswith(".weight") or read(name).any()]


def reject(names: Collection[str], checkpoint: object, config: Any) -> None:
    declarations.reject_unused(names, checkpoint, is_certain=getattr(config, "model_type", None) in _FULLY_MAPPED)


def reject_other_head(stored: Collection[str], read: Callable[[str], Any], config: Any) -> None:
    """transformers 4 ties whatever the checkpoint holds, and transformers 5 only a head that equals the embedding."""
    names = ("model.embed_tokens.weight", "lm_head.weight")
    if getattr(config, "tie_word_embeddings", False) and all(name in stored for name in names):
        import transformers

        embedding, head = map(read, names)
        rows = slice(None, None, len(head) // _SAMPLED_ROWS + 1)  # the files are mapped, so only these are read
        is_other = head.shape == embedding.shape and not head[rows].equal(embedding[rows].to(head.dtype))
        if is_other and not transformers.__version__.startswith("4."):
            why = "the checkpoint's lm_head.weight differs from its embedding and would be lost; set it to false"
            declarations.reject_mismatches({"tie_word_embeddings": why})
