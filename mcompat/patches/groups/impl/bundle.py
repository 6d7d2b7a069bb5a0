"""A `ProcessGroupCollection` for the releases before 0.15."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

from mcompat.errors import UsageError
from mcompat.patches.groups.impl.defaults import NAMES, custom_groups, default_group, groups_in

_Fields: Any = dataclasses.make_dataclass(
    "_Fields", [(name, Any, dataclasses.field(init=False)) for name in NAMES], init=False, repr=False, eq=False
)


def _known(names: Iterable[str]) -> list[str]:
    if unknown := sorted(set(names := list(names)) - set(NAMES)):
        raise UsageError(f"no process group is called {', '.join(unknown)}; the names are {', '.join(NAMES)}")
    return names


class ProcessGroupCollection(_Fields):
    """Process groups by name. Megatron asks `hasattr`, so a group that was not given stays unset."""

    def __init__(self, **groups: Any) -> None:
        for name in _known(groups):
            setattr(self, name, groups[name])

    def __repr__(self) -> str:
        return f"ProcessGroupCollection({', '.join(vars(self)) or 'empty'})"

    @classmethod
    def use_mpu_process_groups(cls, required_pgs: Iterable[str] | None = None) -> ProcessGroupCollection:
        return cls(**{name: default_group(name) for name in (NAMES if required_pgs is None else _known(required_pgs))})


def collection_of(module: Any) -> Any:
    """The groups that a module of 0.11 to 0.14 works on. A module that keeps none shares those of its parts."""
    bundles = (vars(part).get("model_comm_pgs") for part in module.modules())
    bundle = next((bundle for bundle in bundles if bundle is not None), None)
    if isinstance(bundle, ProcessGroupCollection):
        return bundle
    if bundle is not None and custom_groups(bundle):
        return ProcessGroupCollection(**groups_in(bundle))
    return ProcessGroupCollection.use_mpu_process_groups()
