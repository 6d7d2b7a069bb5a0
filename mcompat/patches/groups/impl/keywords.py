"""Turn the bundle keywords of a call into those that the callee takes."""

from __future__ import annotations

import importlib
from collections.abc import Collection
from typing import Any

from mcompat.engine import Function, refuse, signature_of
from mcompat.errors import UsageError
from mcompat.patches.groups.impl.defaults import NAMES, custom_groups, default_group, groups_in, same_group
from mcompat.versions import matches

NEW = "pg_collection"
# The groups that each older bundle held. Its release took all others from `parallel_state`.
_HELD = {
    "model_comm_pgs": "tp pp mp embd pos_embd cp tp_cp hcp ep expt_tp tp_ep tp_ep_pp expt_dp",
    "grad_comm_pgs": "dp dp_cp expt_dp intra_dp_cp intra_expt_dp inter_dist_opt",
    "grad_finalize_pgs": "tp pp embd pos_embd dp_cp cp",
}
KEYWORDS = frozenset({NEW, *_HELD})


def accepted_by(function: Function) -> frozenset[str]:
    parameters = signature_of(function).parameters
    named = KEYWORDS & frozenset(parameters)
    if named or all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
        return named
    # It passes its keywords on, as the layer of 0.21 does. Never drop one that the release may be using.
    return frozenset({NEW}) if matches(">=0.15") else KEYWORDS


def _merged(bundles: dict[str, Any]) -> Any:
    collection = importlib.import_module("megatron.core.process_groups_config").ProcessGroupCollection
    if not any(map(custom_groups, bundles.values())):
        return collection.use_mpu_process_groups()
    held = " ".join(_HELD[keyword] for keyword in bundles).split()
    groups = {name: default_group(name) for name in NAMES if name not in held}
    given: dict[str, Any] = {}
    for bundle in bundles.values():
        for name, group in groups_in(bundle).items():
            if not same_group(given.setdefault(name, group), group):
                raise UsageError(f"{' and '.join(bundles)} disagree about the {name} group")
    return collection(**{**groups, **given})


def translate(kwargs: dict[str, Any], accepted: Collection[str], callee: str, since: str | None = None) -> None:
    """Edit `kwargs` in place. `since` is the first release on which `callee` takes a bundle."""
    foreign = {keyword: kwargs.pop(keyword) for keyword in sorted(KEYWORDS & kwargs.keys()) if keyword not in accepted}
    foreign = {keyword: bundle for keyword, bundle in foreign.items() if bundle is not None}
    if not foreign:
        return
    own = [keyword for keyword in sorted(KEYWORDS) if keyword in accepted]
    for keyword in own:
        if kwargs.get(keyword) is not None:
            if any(bundle is not kwargs[keyword] for bundle in foreign.values()):
                raise UsageError(f"{callee}() got different bundles as {keyword} and {', '.join(foreign)}; pass one")
            return
    if own:
        bundle = foreign[NEW] if NEW in foreign else _merged(foreign)
        kwargs.update(dict.fromkeys([NEW] if NEW in own else own, bundle))
        return
    for keyword, bundle in foreign.items():
        if custom := custom_groups(bundle):
            why = f"it works on the default process groups, and these differ: {', '.join(custom)}"
            refuse(f"{callee}({keyword}=...)", since=since, why=why)
