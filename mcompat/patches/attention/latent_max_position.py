"""MLA's YaRN length is `max_position_embeddings` to 0.13, and then `original_max_position_embeddings`.

`MLATransformerConfig` takes either keyword on every release, and `hasattr` on the class says so: verl drops the keys
that fail that test, which left YaRN at 4096 whatever the model said.

Elsewhere `max_position_embeddings` means the whole context length. So it stays out of `dataclasses.fields`, which
Megatron's launcher fills from arguments of the same name; it is left alone on a subclass that declares it, and on a
config that was not built with it; and if both keywords are passed, `original_max_position_embeddings` wins.
"""

from __future__ import annotations

from mcompat.engine import Patch
from mcompat.engine.fields import Field, add_fields

MLA = "megatron.core.transformer.transformer_config:MLATransformerConfig"
OLD, NEW = "max_position_embeddings", "original_max_position_embeddings"
FIELDS = (Field(OLD, 4096, same_as=NEW, prefer=NEW), Field(NEW, 4096, same_as=OLD, prefer=NEW, readable=True))

PATCH = Patch(
    id="mla-max-position",
    symptom="TypeError: MLATransformerConfig.__init__() got an unexpected keyword argument 'max_position_embeddings'",
    when={"megatron-core": ">=0.11"},
    actions=[add_fields(MLA, lambda: FIELDS)],
    covers=[f"{MLA}({OLD})", f"{MLA}({NEW})", f"{MLA}.{NEW}"],
)
