"""A `functools.partial` that can be read and edited like the `ModuleSpec` that it replaced."""

from __future__ import annotations

import functools
from typing import Any

from mcompat.patches.groups.impl.own_layers import fit_constructor

_FROM_CLASS = "as_mlp_submodule"


class PartialSpec(functools.partial[Any]):
    params: dict[str, Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        merged = {**kwargs, **self.params}
        if kwargs.get("gate"):  # the config's switch, which a spec's own False does not turn off
            merged["gate"] = True
        fit_constructor(self.func, merged)
        return super().__call__(*args, **merged)

    @property
    def submodules(self) -> Any:
        return self.keywords.get("submodules")

    @submodules.setter
    def submodules(self, submodules: Any) -> None:
        self.keywords["submodules"] = submodules

    def _is_from_class(self) -> bool:
        return getattr(self.func, "__name__", None) == _FROM_CLASS

    @property
    def module(self) -> Any:
        if getattr(self.func, "__name__", None) == "_build_shared_experts":
            from megatron.core.transformer.moe.shared_experts import SharedExpertMLP

            return SharedExpertMLP
        return self.func.__self__ if self._is_from_class() else self.func  # type: ignore[attr-defined]

    @module.setter
    def module(self, module: Any) -> None:
        # The layer calls its MLP with a mixture's keywords; a dense MLP's class method adapts them.
        builder = getattr(module, _FROM_CLASS, module) if self._is_from_class() else module
        self.__setstate__((builder, self.args, self.keywords, vars(self)))  # type: ignore[attr-defined]


def editable(builder: Any) -> Any:
    """`builder`, with itself and the builders of its experts made editable."""
    if type(builder) is functools.partial:
        builder = PartialSpec(builder.func, *builder.args, **builder.keywords)
        builder.params = {}
    submodules = getattr(builder, "submodules", None)
    for name in ("experts", "shared_experts"):
        if hasattr(submodules, name):
            setattr(submodules, name, editable(getattr(submodules, name)))
    return builder
