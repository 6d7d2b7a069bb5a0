"""mbridge mishandles tied embeddings in three ways.

- A tied Qwen model edits a name table that belongs to its class. An untied model loaded later fails, or with
  `memory_efficient` gets the embedding as its output layer. Each bridge now has a table of its own.
- Other families look for `lm_head.weight` on the last pipeline stage, which a tied checkpoint lacks. They now read the
  embedding.
- The head from mbridge's own `make_value_model` takes the embedding's name in a tied model. It is now left fresh by a
  load, and an export, which would overwrite the embedding with it, is refused.

It can go when mbridge keeps its tables on the instance and unties its value models.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, refuse, wrap
from mcompat.patches.bridges._targets import BRIDGE, MBRIDGE

_OUTPUT = "output_layer.weight"
_EMBEDDING = "embedding.word_embeddings.weight"


def own_table(original: Function) -> Function:
    edited_tables: set[int] = set()  # the classes' tables that a tied model would have changed

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        self._DIRECT_MAPPING = dict(self._DIRECT_MAPPING)
        original(self, *args, **kwargs)
        shared = type(self)._DIRECT_MAPPING
        if self._DIRECT_MAPPING.get(_OUTPUT) != shared.get(_OUTPUT):
            edited_tables.add(id(shared))
        elif id(shared) in edited_tables:
            corrected(PATCH.id, "this untied model would look for its output layer under the embedding's name")

    return __init__


def _head_has_embedding_name(bridge: Any, model: Any) -> bool:
    from mcompat.patches.bridges.impl.model_view import unwrap

    table, layer = bridge._DIRECT_MAPPING, getattr(unwrap(model), "output_layer", None)
    weight = None if layer is None else dict(layer.named_parameters()).get("weight")
    return _OUTPUT in table and table[_OUTPUT] == table.get(_EMBEDDING) and weight is not None and len(weight) == 1


def load_tied(original: Function) -> Function:
    def load_weights(self: Any, models: Any, weights_path: str, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.bridges.impl.model_view import view

        table = self._DIRECT_MAPPING
        tied = getattr(self.hf_config, "tie_word_embeddings", False) and table.keys() >= {_OUTPUT, _EMBEDDING}
        if tied and table[_OUTPUT] not in self._get_safetensor_io(weights_path).load_hf_weight_names():
            self._DIRECT_MAPPING = {**table, _OUTPUT: table[_EMBEDDING]}
        models = [view(model, {_OUTPUT: None} if _head_has_embedding_name(self, model) else {}) for model in models]
        return original(self, models, weights_path, *args, **kwargs)

    return load_weights


def protect_embedding(original: Function) -> Function:
    def export_weights(self: Any, models: Any, *args: Any, **kwargs: Any) -> Any:
        if any(_head_has_embedding_name(self, model) for model in models):
            why = "the head would go out under the embedding's name. Use mcompat.attach_value_head"
            refuse("Exporting a tied model whose output layer is a value head", why=why, package="mbridge")
        return original(self, models, *args, **kwargs)

    return export_weights


PATCH = Patch(
    id="mbridge-tied-embeddings",
    symptom="ValueError: Weights set() not found in safetensors files",
    when=MBRIDGE,
    kind="correction",
    actions=[
        wrap(f"{BRIDGE}.__init__", own_table, confirm=mentions("_adjust_mapping_for_shared_weights")),
        wrap(f"{BRIDGE}.load_weights", load_tied, confirm=mentions("_get_safetensor_io")),
        wrap(f"{BRIDGE}.export_weights", protect_embedding, confirm=mentions("_weight_to_hf_format")),
    ],
)
