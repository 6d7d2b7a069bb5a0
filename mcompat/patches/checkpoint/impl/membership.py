"""Which parameters each group held. Megatron saves one rank's groups, and not what is in them.

`save` adds a record of all ranks' groups to the optimizer's common state. Megatron's loaders pass over it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from mcompat.distcp import optimizers
from mcompat.distcp.optimizers import RECORD, Node
from mcompat.patches.checkpoint.impl import remainders
from mcompat.patches.checkpoint.impl.agreement import gathered
from mcompat.patches.checkpoint.impl.keys import spellings
from mcompat.patches.checkpoint.impl.param_groups import Group
from mcompat.patches.checkpoint.impl.reader import shards_of
from mcompat.patches.checkpoint.impl.request import Request

Name = tuple[str, tuple[int, ...]]  # a key, and the layer and expert under it


def _names(request: Request, parameters: list[torch.Tensor]) -> Iterator[Name]:
    for parameter in parameters:
        sharding = request.shardings.get(id(parameter))
        # A later stage's copy of a tied embedding has the embedding's key, and may be in another group.
        if sharding is not None and not (isinstance(sharding.replica_id, tuple) and sharding.replica_id[0]):
            for shard in shards_of(sharding)[:1]:
                yield shard.key, tuple(map(int, shard.global_offset[: shard.prepend_axis_num]))


def _is_plain(value: Any) -> bool:
    return (
        all(map(_is_plain, value)) if type(value) is tuple else value is None or type(value) in (bool, int, float, str)
    )


def _settings(group: Group) -> Group:
    values = {key: value.item() if torch.is_tensor(value) and not value.ndim else value for key, value in group.items()}
    return {key: value for key, value in values.items() if _is_plain(value)}


def _own_groups(chain: list[Node]) -> Iterator[tuple[Group, list[Name]]]:
    for node in chain:
        if isinstance(node, Request) and node.optimizer.optimizer is not None:
            for group, members in zip(node.optimizer.optimizer.param_groups, node.members(), strict=True):
                if members:
                    yield _settings(group), list(_names(node, members))


def record(state: Any) -> None:
    """Add the record to each optimizer in a sharded state dictionary. Every rank calls this."""
    found = dict(optimizers.find(state))
    everyone = gathered({place: list(_own_groups(chain)) for place, chain in found.items()})
    for place, chain in found.items():
        if not isinstance(chain[0], Request):
            continue
        groups: list[Group] = []
        members: dict[str, dict[tuple[int, ...], int]] = defaultdict(dict)
        for settings, names in (group for rank in everyone for group in rank.get(place, ())):
            groups += [] if settings in groups else [settings]
            for key, offsets in names:
                members[key][offsets] = groups.index(settings)
        # Tuples, since Megatron would walk through dictionaries and lists, and pair them with a request's.
        chain[0][RECORD] = {
            "groups": tuple(groups),
            "members": tuple((key, tuple(places.items())) for key, places in members.items()),
            "remainders": remainders.keeps_remainders(chain[0].optimizer.optimizer),
        }


class Record:
    """Empty for a checkpoint that was saved without one."""

    def __init__(self, saved: list[Node]) -> None:
        recorded = saved[0].get(RECORD, {})
        self.groups: list[Group] = list(recorded.get("groups", ()))
        self.kept_remainders: bool = recorded.get("remainders", False)
        self._members = {key: dict(places) for key, places in recorded.get("members", ())}

    def groups_of(self, request: Request) -> list[dict[str, Group]]:
        """For each running group, the saved groups that its parameters were in, each under one parameter's key."""
        result = []
        for parameters in request.members():
            found: dict[int, str] = {}
            for key, offsets in _names(request, parameters if self._members else []):
                places = next((self._members[name] for name in spellings(key) if name in self._members), {})
                if offsets in places:
                    found.setdefault(places[offsets], f"{key}{list(offsets) or ''}")
            result.append({name: self.groups[index] for index, name in found.items()})
        return result
