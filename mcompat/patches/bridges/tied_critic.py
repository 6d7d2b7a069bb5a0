"""After a load, megatron-bridge sends a tied model's embedding to the output layer of the last pipeline stage.

It goes by the config, which still says "tied" once a value head has replaced that layer, and the process aborts on a
buffer of the wrong size. The broadcast is now left out, on every stage, for a model that has the value head.

It can go when the bridge asks the model instead of the config.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Patch, mentions, wrap
from mcompat.patches.bridges._targets import MEGATRON_BRIDGE, MODEL_BRIDGE


def spare_the_head(original: Function) -> Function:
    from mcompat.weights import is_value_head

    def _broadcast_shared_embeddings(self: Any, megatron_model: Any) -> Any:
        # The load has just gathered these from all stages.
        if any(map(is_value_head, getattr(self, "_cached_param_names", ()))):
            return None
        return original(self, megatron_model)

    return _broadcast_shared_embeddings


PATCH = Patch(
    id="megatron-bridge-tied-critic",
    symptom="The process aborts while loading a critic with tied embeddings on two pipeline stages",
    when=MEGATRON_BRIDGE,
    actions=[wrap(f"{MODEL_BRIDGE}._broadcast_shared_embeddings", spare_the_head, confirm=mentions("output_layer"))],
)
