"""A policy's distributed checkpoint has no value head, so loading it into a critic fails on the missing key.

With this patch, `dist_checkpointing.load` leaves a head from `mcompat.attach_value_head` as it is when the checkpoint
has none. A framework's critic, whose `output_layer.weight` has one row, is loaded into the head. A bias that the head
lacks is refused. Models without such a head are not affected. The patch stays for as long as the value head does.
"""

from __future__ import annotations

import dataclasses
import logging
import sys
from typing import Any

from mcompat.engine import Function, Patch, has_parameter, wrap

_HEAD = ("output_layer.value_weight", "output_layer.value_bias")


def _is_head(value: Any) -> bool:
    # Optimizer state carries the parameter's key too. If that is asked for and missing, the load has to fail.
    key = getattr(value, "key", None)
    return isinstance(key, str) and key.endswith(_HEAD) and "optimizer.state." not in key


def _fitted_to(checkpoint_dir: Any, state: Any) -> Any:
    from megatron.core.dist_checkpointing import LocalNonpersistentObject, load_tensors_metadata
    from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values

    from mcompat.value_head.head import refuse_bias

    if not any(map(_is_head, nested_values(state))):
        return state
    stored = load_tensors_metadata(str(checkpoint_dir))

    wanted = {value.key for value in nested_values(state) if _is_head(value)}

    def fit(value: Any) -> Any:
        if not _is_head(value):
            return value
        layer, _, part = value.key.rpartition("value_")
        is_frameworks = f"{layer}weight" in stored and stored[f"{layer}weight"].global_shape[0] == 1
        prefix = layer if is_frameworks and f"{layer}value_weight" not in stored else f"{layer}value_"
        if f"{prefix}bias" in stored and f"{layer}value_bias" not in wanted:
            refuse_bias(f"{prefix}bias")
        if prefix + part in stored:
            return value if prefix + part == value.key else dataclasses.replace(value, key=prefix + part)
        if f"{prefix}weight" in stored:  # a head without a bias
            return LocalNonpersistentObject(value.data.new_zeros(1))
        logging.getLogger("mcompat").info("%s has no value head; the model keeps its own", checkpoint_dir)
        return LocalNonpersistentObject(value.data)

    return dict_list_map_outplace(fit, state)


def keep_head_if_absent(original: Function) -> Function:
    def load(sharded_state_dict: Any, checkpoint_dir: Any, *args: Any, **kwargs: Any) -> Any:
        if "mcompat.value_head.head" in sys.modules:
            sharded_state_dict = _fitted_to(checkpoint_dir, sharded_state_dict)
        return original(sharded_state_dict, checkpoint_dir, *args, **kwargs)

    return load


PATCH = Patch(
    id="fresh-value-head",
    symptom="KeyError: 'output_layer.value_weight from model not in state dict'",
    when={"megatron-core": ">=0.11"},
    actions=[
        wrap(
            "megatron.core.dist_checkpointing.serialization:load",
            keep_head_if_absent,
            needed=has_parameter("sharded_state_dict"),
        )
    ],
)
