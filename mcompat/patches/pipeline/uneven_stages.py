"""Uneven pipeline stages fail when no stage is left for the middle, and misplace layers when only the last is set.

With two stages and both `num_layers_in_first_pipeline_stage` and `num_layers_in_last_pipeline_stage`, 0.11 and 0.12
divide by zero, and every release does under virtual pipelining. With only the last one set and virtual pipelining,
0.11 to 0.13 give later stages the layer numbers of earlier ones, with no error, so they load the wrong weights.

Megatron's own arithmetic is shown the same split, spelled in a way that it handles. The config keeps its values.
"""

from __future__ import annotations

import contextlib
import copy
from typing import Any

from mcompat.engine import Function, Patch, corrected, mentions, wrap
from mcompat.errors import UsageError

FIRST, LAST = "num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage"
CONFIG = "megatron.core.transformer.transformer_config:TransformerConfig"
_SPLITS = mentions(LAST)
OLD = {"megatron-core": "<0.13"}


def respelled(config: Any) -> Any:
    """The same split, with the first stage's size given, and with a middle stage."""
    first, last = getattr(config, FIRST, None), getattr(config, LAST, None)
    if last is None or (stages := config.pipeline_model_parallel_size) < 2:
        return config
    each, left_over = divmod(config.num_layers - last, stages - 1)
    if left_over or not (first is None or (stages == 2 and first == each)):
        return config
    config = copy.copy(config)
    setattr(config, FIRST, each)
    setattr(config, LAST, None if stages == 2 else last)
    return config


def on_respelled(original: Function) -> Function:
    def function(config: Any, *args: Any, **kwargs: Any) -> Any:
        answer = original(same_split := respelled(config), *args, **kwargs)
        with contextlib.suppress(ZeroDivisionError, AssertionError):
            if same_split is not config and original(config, *args, **kwargs) != answer:
                corrected(PATCH.id, "this pipeline stage would take the layer numbers, and weights, of another")
        return answer

    return function


def allow_no_middle(original: Function) -> Function:
    def __post_init__(self: Any, *args: Any, **kwargs: Any) -> Any:
        first, last = getattr(self, FIRST), getattr(self, LAST)
        if first is None or last is None or self.pipeline_model_parallel_size != 2:
            return original(self, *args, **kwargs)
        if last <= 0 or first + last != self.num_layers:
            raise UsageError(f"two pipeline stages of {first} and {last} layers cannot hold {self.num_layers} layers")
        setattr(self, LAST, None)
        try:
            return original(self, *args, **kwargs)
        finally:
            setattr(self, LAST, last)

    return __post_init__


# No probe can see a division by zero, and the two spellings give one answer on a release that is right.
PATCH = Patch(
    id="uneven-pipeline-stages",
    symptom="ZeroDivisionError with num_layers_in_first_pipeline_stage and num_layers_in_last_pipeline_stage",
    when={"megatron-core": ">=0.11"},
    kind="correction",
    actions=[
        wrap(f"{CONFIG}.__post_init__", allow_no_middle, confirm=_SPLITS, when=OLD),
        wrap(
            "megatron.core.transformer.transformer_block:get_num_layers_to_build",
            on_respelled,
            confirm=_SPLITS,
            when=OLD,
        ),
        wrap("megatron.core.transformer.transformer_layer:get_transformer_layer_offset", on_respelled, confirm=_SPLITS),
    ],
)
