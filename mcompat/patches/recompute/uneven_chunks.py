"""To 0.16, uniform recomputation raises when `recompute_num_layers` does not divide a stage's layers.

The last chunk is shorter, as on 0.17. The patch can go when that is the oldest release.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from mcompat.engine import Function, Patch, mentions, wrap


class _NoLayer(NamedTuple):
    layer_number: int  # read to choose the FP8 context

    def __call__(self, hidden_states: Any, context: Any = None, **_: Any) -> Any:
        return hidden_states, context


def fill_the_last_chunk(original: Function) -> Function:
    def _get_layer(self: Any, layer_number: int) -> Any:
        count, config = len(self.layers), self.config
        if layer_number >= count and config.recompute_granularity == "full" and config.recompute_method == "uniform":
            spare = -count % config.recompute_num_layers
            if layer_number < count + spare:
                return _NoLayer(self.layers[-1].layer_number)
        return original(self, layer_number)

    return _get_layer


PATCH = Patch(
    id="recompute-uneven-chunks",
    symptom="IndexError: index 3 is out of range, in TransformerBlock._get_layer",
    when={"megatron-core": ">=0.11,<0.17"},
    actions=[
        wrap(
            "megatron.core.transformer.transformer_block:TransformerBlock._get_layer",
            fill_the_last_chunk,
            needed=mentions("layers"),
        )
    ],
)
