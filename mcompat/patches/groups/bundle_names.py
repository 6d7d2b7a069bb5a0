"""The bundle of process groups is `ModelCommProcessGroups` on 0.12 to 0.14, and `ProcessGroupCollection` from 0.15.

Both classes, `GradCommProcessGroups` and `GradFinalizeProcessGroups` can be imported and filled on every release; where
one is missing it is the collection, which has all their fields. Models, blocks, layers and attention modules have both
`.pg_collection` and `.model_comm_pgs`. On 0.11 and 0.12 these give the default groups, the only ones in use there.

It can go when 0.14 is no longer supported and frameworks use only the new name.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mcompat.engine import Action, Patch, add, alias, provide_module, replace
from mcompat.engine.actions import load
from mcompat.patches._declare import on

_MODULE = "megatron.core.process_groups_config"
_NEW, _MODEL = "ProcessGroupCollection", "ModelCommProcessGroups"
_OLD = (_MODEL, "GradCommProcessGroups", "GradFinalizeProcessGroups")
_BACKPORT = f"mcompat.patches.groups.impl.bundle:{_NEW}"
_OWNERS = (
    "megatron.core.models.common.language_module.language_module:LanguageModule",
    "megatron.core.transformer.transformer_block:TransformerBlock",
    "megatron.core.transformer.transformer_layer:TransformerLayer",
    "megatron.core.transformer.attention:Attention",
)


class Fallback:
    """An attribute that is computed unless the instance sets its own. A property would forbid that."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self.compute = compute

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        return self if module is None else self.compute(module)


def _groups_in_use() -> Fallback:
    return Fallback(load("mcompat.patches.groups.impl.bundle:collection_of"))


def _the_collection() -> Fallback:
    return Fallback(lambda module: module.pg_collection)


def _fillable(bundle: type) -> type:
    return type(bundle.__name__, (load(_BACKPORT),), {"__module__": _MODULE})


def _attributes(owner: str) -> list[Action]:
    return [
        add(f"{owner}.pg_collection", _groups_in_use, when=on("<0.15")),
        add(f"{owner}.model_comm_pgs", _the_collection),
    ]


PATCH = Patch(
    id="group-bundle-names",
    symptom="ImportError: cannot import name 'ProcessGroupCollection' from 'megatron.core.process_groups_config'",
    when=on(">=0.11"),
    actions=[
        provide_module(_MODULE, dict.fromkeys((_NEW, *_OLD), _BACKPORT), when=on("<0.12")),
        alias(f"{_MODULE}:{_NEW}", _BACKPORT, when=on(">=0.12,<0.15")),
        # 0.12 declares two bundles, but they take no arguments and nothing there uses them.
        *(
            replace(
                f"{_MODULE}:{name}",
                _fillable,
                needed=lambda bundle: not bundle.__init__.__code__.co_varnames[1:],
                when=on(">=0.12,<0.13"),
            )
            for name in _OLD[:2]
        ),
        *(alias(f"{_MODULE}:{name}", f"{_MODULE}:{_NEW}", when=on(">=0.12")) for name in _OLD),
        *(action for owner in _OWNERS for action in _attributes(owner)),
    ],
)
