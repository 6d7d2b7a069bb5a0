"""`dist_checkpointing.load` for a checkpoint that any release wrote."""

from __future__ import annotations

import contextvars
import os
from collections.abc import Callable
from typing import Any

from torch.distributed.checkpoint import CheckpointException

from mcompat.distcp import optimizers
from mcompat.distcp.optimizers import BY_PARAMETER, FORMATS, MIXED_PRECISION, PLAIN, Node, Place
from mcompat.distcp.stored import CONFIG, INDEX, Checkpoint
from mcompat.errors import MCompatError, UnsupportedError, UsageError
from mcompat.patches.checkpoint.impl.keys import with_stored_keys
from mcompat.patches.checkpoint.impl.request import Request
from mcompat.patches.checkpoint.impl.resumption import Resumption, own_keys

_WANTED = "mcompat: optimizer state"

# Whether the load in progress reads optimizer state by itself; None outside a load.
_reads_optimizer: contextvars.ContextVar[bool | None] = contextvars.ContextVar("reads_optimizer", default=None)


def left_to_megatron(stored: dict[str, Any]) -> dict[str, Any]:
    """Without the entries that are read by other means, which a `strict` load would report as unused."""
    reads_optimizer = _reads_optimizer.get()
    if reads_optimizer is None:
        return stored
    return {
        name: entry
        for name, entry in stored.items()
        if entry.key != "common_state" and not (reads_optimizer and optimizers.OPTIMIZER_KEY.fullmatch(entry.key))
    }


def _remove(holder: Node, chain: list[Node]) -> None:
    """Take the optimizers' own entries out of `holder`, and leave what the program added."""
    for index, node in enumerate(chain):
        for key in own_keys(node):
            node.pop(key, None)
        if node is not holder and not node:
            del holder[index]


class _Site:
    """An optimizer, or a chain of them, that the program asks for and the checkpoint has."""

    def __init__(self, checkpoint: Checkpoint, place: Place, chain: list[Node], saved: list[Node]) -> None:
        where = f"{optimizers.describe(place)} in {checkpoint.folder}"
        counterparts = [[node] for node in saved]
        if len(chain) != len(saved):
            # Whether the experts get an optimizer of their own depends on the layout, and on the release.
            if optimizers.kind_of(saved[0]) not in (*BY_PARAMETER, PLAIN, MIXED_PRECISION):
                raise UnsupportedError(
                    f"{where} holds {len(saved)} optimizers in the format {optimizers.kind_of(saved[0])}, "
                    f"which cannot be divided among {len(chain)}"
                )
            counterparts = [saved] * len(chain)
        self.place = place
        self.members = [Resumption(checkpoint, *pair, where) for pair in zip(chain, counterparts, strict=True)]

    def take_from(self, request: Node) -> None:
        holder = optimizers.at(request, self.place)
        chain = optimizers.chain_in(holder)
        self._is_chain = chain[0] is not holder
        _remove(holder, chain)

    def put_into(self, state: Node, loaded: dict[int, Any]) -> None:
        holder = optimizers.at(state, self.place)
        _remove(holder, optimizers.chain_in(holder))
        for index, member in enumerate(self.members):
            (holder.setdefault(index, {}) if self._is_chain else holder).update(member.finish(loaded))


def _sites(checkpoint: Checkpoint, request: Any) -> list[_Site]:
    from megatron.core.dist_checkpointing import load_common_state_dict
    from megatron.core.dist_checkpointing.dict_utils import nested_values

    asked = [
        (place, chain)
        for place, chain in optimizers.find(request)
        if all(optimizers.kind_of(node) in (*FORMATS, PLAIN, MIXED_PRECISION) for node in chain)
        and all(optimizers.kind_of(node) != MIXED_PRECISION or optimizers.MAIN_GROUPS in node for node in chain)
        # An optimizer's plain `state_dict()` is all common state, and comes back as it was saved.
        and (isinstance(chain[0], Request) or any(hasattr(entry, "key") for entry in nested_values(chain)))
    ]
    common = load_common_state_dict(str(checkpoint.folder)) if asked else {}
    pairs = [(place, chain, optimizers.chain_in(optimizers.at(common, place))) for place, chain in asked]
    return [_Site(checkpoint, place, chain, saved) for place, chain, saved in pairs if saved]


def _load(checkpoint: Checkpoint, request: Any, megatron_load: Callable[[Any], Any], is_strict: bool) -> Any:
    from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace

    sites = _sites(checkpoint, request)
    members = [member for site in sites for member in site.members]
    request = dict_list_map_outplace(lambda entry: entry, request)
    for site in sites:
        site.take_from(request)
    if wanted := {number: entry for member in members for number, entry in member.wanted.items()}:
        request[_WANTED] = {str(number): entry for number, entry in wanted.items()}

    token = _reads_optimizer.set(any(member.reads_by_itself for member in members))
    try:
        result = megatron_load(with_stored_keys(checkpoint, request, supply_extra_state=is_strict))
    finally:
        _reads_optimizer.reset(token)
    state = result[0] if isinstance(result, tuple) else result
    loaded = {int(number): value for number, value in state.pop(_WANTED, {}).items()}
    for site in sites:
        site.put_into(state, loaded)
    return result


def load(request: Any, folder: Any, megatron_load: Callable[[Any], Any], is_strict: bool) -> Any:
    """`megatron_load` takes the request. `is_strict` says that a key which the checkpoint lacks is an error."""
    if not any(os.path.isfile(os.path.join(folder, name)) for name in (CONFIG, INDEX)):
        return megatron_load(request)  # remote storage, or no checkpoint, which Megatron says itself
    try:
        checkpoint = Checkpoint(folder)
    except MCompatError as unreadable:
        try:
            return megatron_load(request)  # older releases have other backends
        except (Exception, CheckpointException) as error:
            if isinstance(unreadable, UsageError) or os.path.exists(os.path.join(folder, INDEX)):
                raise unreadable from error
            raise
    try:
        return _load(checkpoint, request, megatron_load, is_strict)
    except (Exception, CheckpointException):
        # Only now: every rank looking at every file would weigh on a shared file system.
        checkpoint.check()
        raise
