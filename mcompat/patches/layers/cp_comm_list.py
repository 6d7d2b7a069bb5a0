"""To 0.16, a `cp_comm_type` with one entry for each layer raises in the last layer, having given each the next's.

Each layer gets its own, as on 0.17. A list with a spare first entry, as those releases needed, is read as before. The
patch can go when 0.17 is the oldest release.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, mentions, wrap
from mcompat.patches import _shadow


def count_from_one(original: Function) -> Function:
    def __init__(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        kinds = config.cp_comm_type
        if not isinstance(kinds, list) or len(kinds) != config.num_layers:
            original(self, config, *args, **kwargs)
            return
        with _shadow.attribute(config, "cp_comm_type", [kinds[0], *kinds]):
            original(self, config, *args, **kwargs)

    return __init__


PATCH = Patch(
    id="cp-comm-type-list",
    symptom="IndexError: list index out of range when instantiating TransformerLayer",
    when={"megatron-core": ">=0.11,<0.17"},
    actions=[
        wrap(
            "megatron.core.transformer.transformer_layer:TransformerLayer.__init__",
            count_from_one,
            needed=mentions("cp_comm_type"),
        )
    ],
)
