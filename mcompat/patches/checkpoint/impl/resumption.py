"""Load one optimizer's state, and hand it back as the running release would have saved it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from mcompat.distcp import optimizers
from mcompat.distcp.optimizers import BY_PARAMETER, FLATTENED, FORMAT, FORMATS, MIXED_PRECISION, PLAIN, Node
from mcompat.distcp.stored import Checkpoint
from mcompat.engine import corrected
from mcompat.errors import UnsupportedError, UsageError
from mcompat.patches.checkpoint.impl import param_groups, remainders
from mcompat.patches.checkpoint.impl.common_state import load_object
from mcompat.patches.checkpoint.impl.distributed_state import Filling
from mcompat.patches.checkpoint.impl.membership import Record
from mcompat.patches.checkpoint.impl.request import Request
from mcompat.patches.checkpoint.impl.saved_tensors import ByPosition, SavedTensors, pieces, saved_tensors
from mcompat.versions import matches

_DISTRIBUTED_KEYS = ("optimizer", "grad_scaler", "param_state", FORMAT)
_OWN_KEYS = {PLAIN: ("state", "param_groups"), MIXED_PRECISION: ("optimizer", "grad_scaler", optimizers.MAIN_GROUPS)}
# What Adam and SGD allocate in their first step, and the setting by which a parameter group is known to have it.
_MOMENTS = {"exp_avg": "betas", "exp_avg_sq": "betas", "momentum_buffer": "momentum"}
_ABSENT = object()


def own_keys(node: Node) -> Sequence[str]:
    """The keys that the optimizer put in a node. A program may add others."""
    return (*_OWN_KEYS.get(optimizers.kind_of(node) or "", _DISTRIBUTED_KEYS), optimizers.RECORD)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Like Megatron's own map, but an absent entry is left out, as is a dictionary that this empties."""
    if isinstance(value, dict):
        result = {key: new for key, item in value.items() if (new := _mapped(function, item)) is not _ABSENT}
        return result if result or not value else _ABSENT
    if isinstance(value, list):
        return [new for item in value if (new := _mapped(function, item)) is not _ABSENT]
    return function(value)


def _is_sharded(value: Any) -> bool:
    from megatron.core.dist_checkpointing.mapping import ShardedBase

    return isinstance(value, ShardedBase)


def _unwrapped(value: Any) -> Any:
    from megatron.core.dist_checkpointing import LocalNonpersistentObject

    return value.unwrap() if isinstance(value, LocalNonpersistentObject) else value


def _is_moment(key: str) -> bool:
    """Whether the key names optimizer state other than the main weights, whichever optimizer's it is."""
    match = optimizers.PARAMETER_STATE.fullmatch(key)
    return (
        match["state"] not in optimizers.MAIN_WEIGHTS.values() if match else ".exp_avg" in key or ".param_state/" in key
    )


def _holds_moments(checkpoint: Checkpoint) -> bool:
    return any(map(_is_moment, checkpoint.keys))


def _scopes(checkpoint: Checkpoint) -> set[str]:
    return {match["scope"] for match in map(optimizers.OPTIMIZER_KEY.fullmatch, checkpoint.keys) if match}


def _respell_buffer_types(gathered: Any, running: list[Node]) -> None:
    """Each buffer's state lies under its type, which is a pair of dtypes up to 0.19 and a string after."""
    for index, types in enumerate(running):
        if gathered and len(saved := gathered.get(index, ())) == len(types) == 1:
            gathered[index] = dict(zip(types, saved.values(), strict=True))


class Resumption:
    """Made and planned before Megatron loads anything. That loads `wanted`, and `finish` builds the node from it.

    Megatron would merge the saved common state into the request by position, which holds only within one release.
    """

    def __init__(self, checkpoint: Checkpoint, node: Node, saved: list[Node], where: str, position: int) -> None:
        """`saved` is the whole saved chain, and `position` the node's place in the running one."""
        from megatron.core.dist_checkpointing.dict_utils import nested_values

        if isinstance(node, Request) and node.lacks_moments and _holds_moments(checkpoint):
            if matches("<0.12") and "momentum" in node.optimizer.optimizer.defaults:
                corrected("checkpoint-sgd-momentum", "the saved momentum would be passed over")
            is_placed, node = node.witness is not None, node.for_loading()
            if node.witness and not is_placed and len(_scopes(checkpoint)) > 1:
                raise UsageError(
                    f"{where} has no keys yet, and the checkpoint holds several optimizers; "
                    "pass is_loading=True to its sharded_state_dict"
                )
        self._request = node if isinstance(node, Request) else None
        self._checkpoint, self._where = checkpoint, where
        self._counterpart = saved[position if position < len(saved) else 0]
        self._kind, self._saved_kind = optimizers.kind_of(node), str(optimizers.kind_of(self._counterpart))
        self._node = {key: node[key] for key in own_keys(node) if key in node and key != optimizers.RECORD}
        is_distributed = self._request is not None and self._kind in FORMATS
        if self._kind != self._saved_kind and not (is_distributed and self._saved_kind in FORMATS):
            raise UnsupportedError(
                f"{where} was saved by an optimizer of the kind {self._saved_kind!r}, "
                f"and cannot be loaded into one of the kind {self._kind!r}"
            )
        self._entries = [entry for entry in nested_values(self._node) if _is_sharded(entry)]
        if not self._request and self._would_pass_over_moments():
            raise UsageError(
                f"{where} has moments that were not asked for; pass is_loading=True to its sharded_state_dict"
            )
        found = filter(None, (optimizers.OPTIMIZER_KEY.fullmatch(entry.key) for entry in self._entries))
        self.key = next(found, None)  # None if this rank holds none of the optimizer's parameters
        self._tensors: SavedTensors | None = None
        self._filling: Filling | None = None

    def _would_pass_over_moments(self) -> bool:
        """For a copy of a request, which cannot be made again as the original can."""
        if self._kind not in (*BY_PARAMETER, PLAIN, MIXED_PRECISION) or any(_is_moment(e.key) for e in self._entries):
            return False
        has_parameters = bool(self._entries) or any(group.get("params") for group in self._running_groups())
        return has_parameters and _holds_moments(self._checkpoint)

    def locate(self, scope: str, chain: str) -> list[Node]:
        """Find the saved state by the prefixes of its keys. Returns the groups, if each rank saved its own."""
        if self._request and self._kind in FORMATS:
            self._tensors = saved_tensors(self._checkpoint, self._request, self._saved_kind, scope, chain)
        if isinstance(self._tensors, ByPosition):
            is_needed = any(pieces(self._tensors.request.optimizer)) or self._tensors.has_object("optimizer")
            return [self._tensors.object("optimizer")] if is_needed else []
        if self._tensors or not _is_sharded(entry := self._node.get("optimizer", {})):
            return []
        if entry.unique_key not in self._checkpoint.keys:
            raise UnsupportedError(f"{self._where} has no parameter groups for this rank")
        return [load_object(self._checkpoint.objects[entry.unique_key])]

    def plan(self, states: list[Node], record: Record) -> None:
        """Decide everything, and raise any refusal. `states` hold the saved groups of the whole chain."""
        own = optimizers.inner_state(self._counterpart)
        saved = [group for state in (own, *states) for group in state.get("param_groups", ())] + record.groups
        counted = [own] if "common_step" in own.get("state", {}) else [*states, {"param_groups": record.groups}]
        self._step = param_groups.step_count(counted, self._where)
        self._per_parameter = next(
            (s["state"]["common_step"] for s in counted if "common_step" in s.get("state", {})), None
        )
        recorded = record.groups_of(self._request) if self._request else ()
        self._groups = param_groups.Matching(self._running_groups(), saved, self._where, recorded).groups()

        # Moments start as zeros in the first step, so a checkpoint from before that has none.
        is_unstepped = not self._step and not _holds_moments(self._checkpoint)
        absent = {name for name, key in _MOMENTS.items() if is_unstepped and all(key in group for group in saved)}
        if self._tensors:
            filling = Filling(self._tensors, "exp_avg" not in absent, record.kept_remainders)
            self._filling = filling if self._needs_translating(self._tensors, bool(absent)) else None
            if self._filling or isinstance(self._tensors, ByPosition):
                filling.check()
        entries = [] if self._filling else self._entries
        states_of = {id(entry): optimizers.PARAMETER_STATE.fullmatch(entry.key) for entry in entries}
        self._zeros = {number for number, match in states_of.items() if match and match["state"] in absent}
        self.wanted = {id(entry): entry for entry in entries if id(entry) not in self._zeros}

    @property
    def reads_by_itself(self) -> bool:
        return self._filling is not None

    def _needs_translating(self, saved: SavedTensors, lacks_moments: bool) -> bool:
        """Every rank has to decide alike, and one may hold no tensor of this optimizer."""
        inner = saved.request.optimizer.optimizer
        if self._kind != self._saved_kind or remainders.is_precision_aware(inner) or remainders.is_offloading(inner):
            return True
        if saved.holds_remainders or (lacks_moments and isinstance(saved, ByPosition)):
            return True
        if self._kind == optimizers.BUCKETS:
            by_type = saved.request["param_state"].get(0, ())
            asks_old = any(isinstance(dtype, tuple) for dtype in by_type)
            asks_old = asks_old or optimizers.means_old_buffer_types(saved.request.metadata.get("checkpoint_version"))
            spellings = filter(None, map(optimizers.BUFFER_TYPE.search, self._checkpoint.keys))
            return any(bool(spelling["old"]) != asks_old for spelling in spellings)
        return self._kind == FLATTENED and not self._checkpoint.has_shape_records

    def finish(self, loaded: dict[int, Any]) -> Node:
        def fill(value: Any) -> Any:
            if id(value) in self._zeros:
                return torch.zeros_like(value.data)
            # A `strict` setting that allows missing keys takes them out of the request.
            return loaded.get(id(value), _ABSENT) if _is_sharded(value) else _unwrapped(value)

        node = {"param_state": self._filling.read(), FORMAT: FLATTENED} if self._filling else _mapped(fill, self._node)
        if self._saved_kind in (*BY_PARAMETER, PLAIN, MIXED_PRECISION):
            node.pop("grad_scaler", None)
            node.update({key: self._counterpart[key] for key in ("grad_scaler",) if key in self._counterpart})
        elif isinstance(self._tensors, ByPosition) and self._tensors.has_object("grad_scaler"):
            node.setdefault("grad_scaler", self._tensors.object("grad_scaler"))
        if self._kind == optimizers.GATHERED and self._request and not self._filling:
            _respell_buffer_types(node.get("param_state"), self._request.optimizer.gbuf_ranges)
        inner = node if self._kind == PLAIN else node.setdefault("optimizer", {})
        inner["param_groups"] = self._groups
        self._set_step(inner)
        return node

    def _running_groups(self) -> list[Node]:
        inner: Any = self._node if self._kind == PLAIN else self._node["optimizer"]
        groups: list[Node] = _mapped(_unwrapped, (inner.data if _is_sharded(inner) else inner)["param_groups"])
        for group, members in zip(groups, self._request.members() if self._request else (), strict=False):
            group.update({} if members else {"params": []})
        return groups

    def _set_step(self, inner: Node) -> None:
        """Put the count where the running optimizer looks for it: in its groups, or with each parameter."""
        groups, step, per_parameter = inner["param_groups"], self._step, self._per_parameter
        is_torch_adam = param_groups.is_torch_adam(groups[0])
        if self._kind in FORMATS or param_groups.is_fused_adam(groups[0]):
            per_parameter = None
            for group in groups:
                # A capturable optimizer's tensor stays. torch's Adam saves a float, which the fused kernels refuse.
                if not torch.is_tensor(group.get("step")) or group["step"] != step:
                    group["step"] = step
                if not step:
                    group.pop("step", None)
                    group.update({"step": 0} if is_torch_adam or "offload_fraction" in group else {})
        elif is_torch_adam and per_parameter is None:
            per_parameter = torch.tensor(float(step or 0), device="cpu")
        if self._kind not in FORMATS:
            inner.setdefault("state", {}).pop("common_step", None)
            inner["state"].update({} if per_parameter is None else {"common_step": per_parameter})
