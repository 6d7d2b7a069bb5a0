"""An optimizer's sharded state dictionary, which remembers what it was made from."""

from __future__ import annotations

import copy
from collections import OrderedDict
from inspect import BoundArguments
from typing import Any

import torch

from mcompat.engine import Function
from mcompat.errors import UsageError


class Request(dict[Any, Any]):
    """A request is made before the checkpoint is known, so `load` may have to ask for the state in another way.

    Copies and pickles are plain dictionaries, and so is what `save` writes.
    """

    def __init__(self, make: Function, call: BoundArguments) -> None:
        """Call `make`, which is an optimizer's unbound `sharded_state_dict`."""
        from megatron.core.dist_checkpointing.dict_utils import nested_values

        super().__init__(make(*call.args, **call.kwargs))
        arguments = call.arguments
        self.optimizer, self.metadata = call.args[0], arguments.get("metadata") or {}
        # Saving, loading and prefixing all change the model's entries in place.
        self.shardings = {
            getattr(entry.data, "_checkpoint_parameter_id", id(entry.data)): copy.copy(entry)
            for entry in nested_values(arguments.get("model_sharded_state_dict") or {})
            if isinstance(getattr(entry, "data", None), torch.Tensor) and hasattr(entry, "key")
        }
        first = next((entry for entry in nested_values(self) if hasattr(entry, "key")), None)
        self.witness = (first, first.key) if first else None  # shows a prefix that is added later
        self._make, self._signature = make, call.signature
        self._arguments = {**arguments, "model_sharded_state_dict": self.shardings}

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (), None, None, iter(self.items())

    @property
    def lacks_moments(self) -> bool:
        """Before the first step, and without `is_loading`, Megatron asks for no moments and so loads none."""
        inner = self.optimizer.optimizer
        return inner is not None and not self._arguments.get("is_loading") and not any(inner.state.values())

    def members(self) -> list[list[torch.Tensor]]:
        """For each parameter group, the model's parameters that this rank optimizes in it."""
        outer, groups = self.optimizer, self.optimizer.optimizer.param_groups
        if hasattr(outer, "model_param_group_index_map"):
            members: list[list[torch.Tensor]] = [[] for _ in groups]
            for parameter, (group, _) in outer.model_param_group_index_map.items():
                members[group].append(parameter)
            return members
        if hasattr(outer, "float16_groups"):
            return [
                [*half, *full] for half, full in zip(outer.float16_groups, outer.fp32_from_fp32_groups, strict=True)
            ]
        return [group["params"] for group in groups]

    def for_loading(self) -> Request:
        """The same request with the moments, under the prefix that a chain or the program has given this one."""
        from megatron.core.dist_checkpointing.utils import add_prefix_for_sharding

        self.optimizer.optimizer.state.clear()  # the first request left empty entries, which would pass for state
        again = Request(self._make, BoundArguments(self._signature, OrderedDict(self._arguments, is_loading=True)))
        if self.witness:
            entry, key = self.witness
            if not entry.key.endswith(key):
                raise UsageError(f"{key} was renamed, so its moments cannot be found; pass is_loading=True")
            add_prefix_for_sharding(again, entry.key.removesuffix(key))
        return again
