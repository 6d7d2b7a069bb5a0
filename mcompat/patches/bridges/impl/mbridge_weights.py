"""Decide, before mbridge touches a weight, what it should convert."""

from __future__ import annotations

from typing import Any

import torch

from mcompat import weights as declarations
from mcompat.errors import UsageError
from mcompat.patches.bridges.impl import unused_weights
from mcompat.patches.bridges.impl.local_names import fused_name, grouped_name
from mcompat.patches.bridges.impl.model_view import unwrap, view


def _hf_names(bridge: Any, name: str) -> list[str] | None:
    try:
        return list(bridge._weight_name_mapping_mcore_to_hf(name))
    except (NotImplementedError, LookupError, AssertionError, ValueError):  # each family fails in its own way
        return None


def with_te_names(bridge: Any, model: Any) -> Any:
    """The model under the names that the bridge's tables use."""
    changes = {}
    for name, _ in unwrap(model).named_parameters():
        other = grouped_name(name)
        if other is None and (other := fused_name(name)) and _hf_names(bridge, name):
            continue
        if other and _hf_names(bridge, other):
            changes[name] = other
    return view(model, changes)


def _from_all_ranks(bridge: Any, own: dict[str, list[str]]) -> dict[str, list[str]]:
    """Stages and expert ranks hold different parameters; all of them must raise, or the others would hang."""
    for size, group in ((bridge.mpu.pp_size, bridge.mpu.pp_group), (bridge.mpu.ep_size, bridge.mpu.ep_group)):
        if size > 1:
            parts: list[Any] = [None] * size
            torch.distributed.all_gather_object(parts, own, group=group)
            own = {name: value for part in parts for name, value in part.items()}
    return own


def _can_read(files: Any, name: str) -> bool:
    """Some readers serve names that are not in the files."""
    try:
        files.load_one_hf_weight(name)
    except (KeyError, ValueError):
        return False
    return True


def convertible(bridge: Any, models: Any, path: str | None = None) -> list[Any]:
    """The models without the parameters to skip, for a load from `path` or else for an export."""
    files = None if path is None else bridge._get_safetensor_io(path)
    present = set() if files is None else set(files.load_hf_weight_names())
    if files is not None and not present:
        raise UsageError(f"{path} has no safetensors weights. mbridge reads no other format, and downloads none.")
    faults: dict[str, list[str]] = {}  # by global name, the weights missing; none for a parameter with no mapping
    taken: set[str] = set()
    views = []
    for model in models:
        hidden: dict[str, None] = {}
        names = bridge._weight_name_mapping_mcore_local_to_global(model)
        exported = dict(unwrap(model).named_parameters()) if files is None else names
        for local, name in names.items():
            hf_names = None if declarations.is_value_head(name) else _hf_names(bridge, name)
            taken.update(hf_names or ())
            if hf_names is None:
                hidden[local] = None
                if local in exported and not (declarations.is_value_head(name) or declarations.is_declared(name)):
                    faults[name] = []
            elif files is not None and (absent := [n for n in hf_names if not (n in present or _can_read(files, n))]):
                hidden[local], faults[name] = None, absent
        views.append(view(model, hidden))
    faults = _from_all_ranks(bridge, faults)
    declarations.reject_unmapped([name for name, absent in faults.items() if not absent])
    declarations.reject_missing(faults, path)
    if files is not None:
        unused_weights.reject_other_head(present, files.load_one_hf_weight, bridge.hf_config)
        unused = unused_weights.find(present, taken, files.load_one_hf_weight)
        unused_weights.reject(_from_all_ranks(bridge, {name: [] for name in unused}), path, bridge.hf_config)
    declarations.report_partial_load(faults)
    return views
