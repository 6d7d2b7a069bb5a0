"""`dist_checkpointing.load` for a checkpoint that any release wrote."""

from __future__ import annotations

import contextlib
import contextvars
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.distributed.checkpoint import CheckpointException

from mcompat.distcp import optimizers
from mcompat.distcp.optimizers import FORMATS, MIXED_PRECISION, PLAIN, Node, Place
from mcompat.distcp.stored import CONFIG, INDEX, Checkpoint
from mcompat.errors import MCompatError, UsageError
from mcompat.patches.checkpoint.impl.agreement import Ranks, as_torch_would_raise
from mcompat.patches.checkpoint.impl.extra_state import ExtraStates
from mcompat.patches.checkpoint.impl.keys import RERUN_STATE, has_other_rerun_state, mismatches, with_stored_keys
from mcompat.patches.checkpoint.impl.membership import Record
from mcompat.patches.checkpoint.impl.request import Request
from mcompat.patches.checkpoint.impl.resumption import Resumption, own_keys
from mcompat.versions import matches

_WANTED = "mcompat: optimizer state"

_DEFAULT_STRICTNESS = "assume_ok_unexpected"

_in_progress: contextvars.ContextVar[_Load | None] = contextvars.ContextVar("in_progress", default=None)


def left_to_megatron(stored: dict[str, Any]) -> dict[str, Any]:
    """Without the entries that are empty or read by other means, which a `strict` load would report as unused."""
    load = _in_progress.get()
    return {name: entry for name, entry in stored.items() if load is None or not load.passes_over(entry.key)}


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
        self.place = place
        # Whether the experts get an optimizer of their own depends on the layout, and on the release.
        self.members = [Resumption(checkpoint, node, saved, where, index) for index, node in enumerate(chain)]
        scope = next((member.key["scope"] for member in self.members if member.key), "")
        states = [state for state in map(optimizers.inner_state, saved) if state]
        for index, member in enumerate(self.members):
            prefix = f"chained_{index}." if len(chain) > 1 else ""
            states += member.locate(scope, member.key["chain"] or prefix if member.key else prefix)
        record = Record(saved)
        for member in self.members:
            member.plan(states, record)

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


class _Load:
    """Making one decides everything and changes nothing."""

    def __init__(self, checkpoint: Checkpoint, request: Any, is_strict: bool) -> None:
        from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace

        self._sites = _sites(checkpoint, request)
        members = [member for site in self._sites for member in site.members]
        self._reads_optimizer = any(member.reads_by_itself for member in members)
        self._extra_states = ExtraStates(checkpoint, request)
        request = dict_list_map_outplace(self._extra_states.supplied, request)
        for site in self._sites:
            site.take_from(request)
        if wanted := {str(number): entry for member in members for number, entry in member.wanted.items()}:
            request[_WANTED] = wanted
        self._skips_rerun_state = has_other_rerun_state(checkpoint, request)
        if self._skips_rerun_state:
            del request[RERUN_STATE]
        self.request = with_stored_keys(checkpoint, request)
        if self._sites and is_strict and (mismatch := next(mismatches(checkpoint, self.request), None)):
            raise as_torch_would_raise(f"{mismatch} ({checkpoint.folder})")
        self._extra_states.announce_dropped_scales()

    def passes_over(self, key: str) -> bool:
        is_read = key == "common_state" or (self._reads_optimizer and optimizers.OPTIMIZER_KEY.fullmatch(key))
        return bool(is_read) or self._extra_states.is_needless(key)

    def finish(self, result: Any) -> None:
        state = result[0] if isinstance(result, tuple) else result
        loaded = {int(number): value for number, value in state.pop(_WANTED, {}).items()}
        for site in self._sites:
            site.put_into(state, loaded)
        for _, chain in optimizers.find(state):  # those that were not asked for
            chain[0].pop(optimizers.RECORD, None)
        if self._skips_rerun_state:
            state.pop(RERUN_STATE, None)
        self._extra_states.respell(state)


@contextlib.contextmanager
def _naming_damage(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except (Exception, CheckpointException):
        # Only now: every rank looking at every file would weigh on a shared file system.
        checkpoint.check()
        raise


def _load(checkpoint: Checkpoint, request: Any, megatron_load: Callable[[Any], Any], options: Mapping[str, Any]) -> Any:
    strict, strategy = options.get("strict", _DEFAULT_STRICTNESS), type(options.get("sharded_strategy"))
    is_megatrons = strategy.__module__.startswith(("megatron.", "builtins"))
    # From 0.18 some ranks may load weights without the others, if they skip the validation.
    is_alone = not options.get("validate_access_integrity", True) and matches(">=0.18")
    ranks = Ranks(not is_alone or any(optimizers.find(request)), options.get("process_group"))
    with ranks.together(), _naming_damage(checkpoint):
        plan = _Load(checkpoint, request, getattr(strict, "value", strict) == _DEFAULT_STRICTNESS and is_megatrons)

    failure: BaseException | None = None
    token = _in_progress.set(plan)
    try:
        result = megatron_load(plan.request)
    except (Exception, CheckpointException) as error:
        failure = error
        # After any other failure the other ranks may be inside one of Megatron's collectives.
        ranks.are_together &= isinstance(error, CheckpointException) and "FullyParallel" not in strategy.__name__
    finally:
        _in_progress.reset(token)
    with ranks.together(), _naming_damage(checkpoint):
        if failure:
            raise failure
        plan.finish(result)
    return result


def load(request: Any, folder: Any, megatron_load: Callable[[Any], Any], options: Mapping[str, Any]) -> Any:
    """`megatron_load` takes the request. `options` are the other arguments that it was given, by name."""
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
    return _load(checkpoint, request, megatron_load, options)
