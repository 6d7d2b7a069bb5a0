"""Load one optimizer's state, and hand it back as the running release would have saved it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from mcompat.distcp import optimizers
from mcompat.distcp.optimizers import BY_PARAMETER, FLATTENED, FORMAT, FORMATS, MIXED_PRECISION, PLAIN, Node
from mcompat.distcp.stored import Checkpoint
from mcompat.errors import UnsupportedError, UsageError
from mcompat.patches.checkpoint.impl import param_groups
from mcompat.patches.checkpoint.impl.distributed_state import SavedState
from mcompat.patches.checkpoint.impl.request import Request

_DISTRIBUTED_KEYS = ("optimizer", "grad_scaler", "param_state", FORMAT)
_OWN_KEYS = {PLAIN: ("state", "param_groups"), MIXED_PRECISION: ("optimizer", "grad_scaler", optimizers.MAIN_GROUPS)}
# What Adam and SGD allocate in their first step, and the setting by which a parameter group is known to have it.
_MOMENTS = {"exp_avg": "betas", "exp_avg_sq": "betas", "momentum_buffer": "momentum"}
_ABSENT = object()


def own_keys(node: Node) -> Sequence[str]:
    """The keys that the optimizer put in a node. A program may add others."""
    return _OWN_KEYS.get(optimizers.kind_of(node) or "", _DISTRIBUTED_KEYS)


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
    return match["state"] not in optimizers.MAIN_WEIGHTS.values() if match else ".exp_avg" in key


def _holds_moments(checkpoint: Checkpoint) -> bool:
    return any(map(_is_moment, checkpoint.keys))


class Resumption:
    """Made before Megatron loads anything. Megatron then loads `wanted`, and `finish` builds the node from that.

    Megatron would merge the saved common state into the request by position, which holds only within one release.
    """

    def __init__(self, checkpoint: Checkpoint, node: Node, saved: list[Node], where: str) -> None:
        """`saved` is the node's own counterpart, or the whole chain if that was divided differently."""
        from megatron.core.dist_checkpointing.dict_utils import nested_values

        if isinstance(node, Request) and node.lacks_moments and _holds_moments(checkpoint):
            node = node.for_loading()
        self._request = node if isinstance(node, Request) and optimizers.kind_of(node) in FORMATS else None
        self._checkpoint, self._saved, self._where = checkpoint, saved, where
        self._kind, self._saved_kind = optimizers.kind_of(node), optimizers.kind_of(saved[0])
        self._node = {key: node[key] for key in own_keys(node) if key in node}
        if self._kind != self._saved_kind and not (self._request and self._saved_kind in FORMATS):
            raise UnsupportedError(
                f"{where} was saved by an optimizer of the kind {self._saved_kind!r}, "
                f"and cannot be loaded into one of the kind {self._kind!r}"
            )
        entries = [entry for entry in nested_values(self._node) if _is_sharded(entry)]
        if not isinstance(node, Request) and self._would_pass_over_moments(entries):
            raise UsageError(
                f"{where} has moments that were not asked for; pass is_loading=True to its sharded_state_dict"
            )
        self._other_format = self._in_other_format(self._request, entries) if self._request else None
        if self._other_format:
            self._other_format.check_layout()
            entries = []
        self._zeros = {id(entry) for entry in entries if self._never_allocated(entry)}
        self.wanted = {id(entry): entry for entry in entries if id(entry) not in self._zeros}

    @property
    def reads_by_itself(self) -> bool:
        return self._other_format is not None

    def _would_pass_over_moments(self, entries: list[Any]) -> bool:
        """For a copy of a request, which cannot be made again as the original can."""
        if self._kind not in (*BY_PARAMETER, PLAIN, MIXED_PRECISION) or any(_is_moment(e.key) for e in entries):
            return False
        has_parameters = bool(entries) or any(group.get("params") for group in self._running_groups())
        return has_parameters and _holds_moments(self._checkpoint)

    def _in_other_format(self, request: Request, entries: list[Any]) -> SavedState | None:
        matches = filter(None, (optimizers.OPTIMIZER_KEY.fullmatch(entry.key) for entry in entries))
        if (match := next(matches, None)) is None:
            return None
        state = SavedState(self._checkpoint, request, str(self._saved_kind), match["scope"], match["chain"] or "")
        if self._kind != self._saved_kind:
            return state
        if self._kind == FLATTENED:
            return None if self._checkpoint.has_shape_records else state
        if self._kind == optimizers.BUCKETS:
            # Every rank has to decide alike, and one may hold no tensor of this optimizer.
            asks_old = isinstance(next(iter(request["param_state"][0])), tuple)
            asks_old = asks_old or optimizers.means_old_buffer_types(request.metadata.get("checkpoint_version"))
            spellings = filter(None, map(optimizers.BUFFER_TYPE.search, self._checkpoint.keys))
            return state if any(bool(spelling["old"]) != asks_old for spelling in spellings) else None
        return None

    def _never_allocated(self, entry: Any) -> bool:
        match = optimizers.PARAMETER_STATE.fullmatch(entry.key)
        return match is not None and match["state"] in self._unallocated

    @functools.cached_property
    def _unallocated(self) -> set[str]:
        """Moments start as zeros in the first step, so a checkpoint from before that has none."""
        states = [optimizers.inner_state(node) for node in self._saved]
        if not all(states) or param_groups.step_count(states, self._where) or _holds_moments(self._checkpoint):
            return set()
        groups = [group for state in states for group in state["param_groups"]]
        return {name for name, setting in _MOMENTS.items() if all(setting in group for group in groups)}

    def finish(self, loaded: dict[int, Any]) -> Node:
        def fill(value: Any) -> Any:
            if id(value) in self._zeros:
                return torch.zeros_like(value.data)
            # A `strict` setting that allows missing keys takes them out of the request.
            return loaded.get(id(value), _ABSENT) if _is_sharded(value) else _unwrapped(value)

        if self._other_format:
            node = {
                "param_state": self._other_format.read(has_moments="exp_avg" not in self._unallocated),
                FORMAT: FLATTENED,
            }
            if self._saved_kind not in BY_PARAMETER:
                names = ("optimizer", "grad_scaler") if self._other_format.has_object("grad_scaler") else ("optimizer",)
                node.update({name: self._other_format.object(name) for name in names})
        else:
            node = _mapped(fill, self._node)
        if self._saved_kind in (*BY_PARAMETER, PLAIN, MIXED_PRECISION):
            states = [optimizers.inner_state(saved) for saved in self._saved]
            node.pop("grad_scaler", None)
            node.update({key: self._saved[0][key] for key in ("grad_scaler",) if key in self._saved[0]})
        elif "optimizer" in node:
            states = [node["optimizer"]]
        else:
            raise UnsupportedError(f"{self._where} has no parameter groups for this rank")

        inner = node if self._kind == PLAIN else node.setdefault("optimizer", {})
        groups = [group for state in states for group in state["param_groups"]]
        inner["param_groups"] = param_groups.matched(self._running_groups(), groups, self._where)
        self._set_step(inner, states)
        return node

    def _running_groups(self) -> list[Node]:
        inner: Any = self._node if self._kind == PLAIN else self._node["optimizer"]
        groups: list[Node] = _mapped(_unwrapped, (inner.data if _is_sharded(inner) else inner)["param_groups"])
        for group, running in zip(
            groups, self._request.optimizer.optimizer.param_groups if self._request else (), strict=False
        ):
            group.update({} if running["params"] else {"params": []})
        return groups

    def _set_step(self, inner: Node, states: list[Node]) -> None:
        """Put the count where the running optimizer looks for it: in its groups, or with each parameter."""
        groups, step = inner["param_groups"], param_groups.step_count(states, self._where)
        is_torch_adam = param_groups.is_torch_adam(groups[0])
        per_parameter = states[0].get("state", {}).get("common_step")
        if self._kind in FORMATS or param_groups.is_fused_adam(groups[0]):
            per_parameter = None
            for group in groups:
                if group.get("step") != step:  # an equal one stays, since a capturable optimizer's is a tensor
                    group["step"] = step
                if not step:
                    group.pop("step", None)
                    group.update({"step": 0} if is_torch_adam else {})
        elif is_torch_adam and per_parameter is None:
            per_parameter = torch.tensor(float(step or 0), device="cpu")
        if self._kind not in FORMATS:
            inner.setdefault("state", {}).pop("common_step", None)
            inner["state"].update({} if per_parameter is None else {"common_step": per_parameter})
