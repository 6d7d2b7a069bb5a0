"""The vocabulary of `config_overrides`, for the releases before 0.16, which lack it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatch
from typing import Any, TypedDict


class ParamGroupOverride(TypedDict, total=False):
    max_lr: float
    min_lr: float
    start_wd: float
    end_wd: float
    wd_mult: float


@dataclass(frozen=True)
class ParamPredicate:
    """A test of a parameter. Its name alone is its identity."""

    name: str
    fn: Callable[[Any], bool] = field(compare=False)

    def __call__(self, param: Any) -> bool:
        return self.fn(param)


@dataclass(frozen=True)
class ParamWithNamePredicate:
    """A test of a parameter and its name. Its own name alone is its identity."""

    name: str
    fn: Callable[[Any, str], bool] = field(compare=False)

    def __call__(self, param: Any, name: str) -> bool:
        return self.fn(param, name)


def _each(value: Any) -> Iterable[Any]:
    return (value,) if isinstance(value, str) or callable(value) else value


@dataclass(frozen=True)
class ParamKey:
    """Selects the parameters that meet any of its criteria. Each takes one value or a tuple."""

    name: str | tuple[str, ...] = ()
    attr: str | tuple[str, ...] = ()
    predicate: ParamPredicate | tuple[ParamPredicate, ...] = ()
    with_name_predicate: ParamWithNamePredicate | tuple[ParamWithNamePredicate, ...] = ()

    def matches(self, param: Any, param_name: str) -> bool:
        return (
            any(fnmatch(param_name, pattern) for pattern in _each(self.name))
            or any(getattr(param, attribute, False) for attribute in _each(self.attr))
            or any(test(param) for test in _each(self.predicate))
            or any(test(param, param_name) for test in _each(self.with_name_predicate))
        )


def combine_param_group_overrides(param_group_overrides: Iterable[Mapping[str, Any] | None]) -> dict[str, Any]:
    combined: dict[str, Any] = {}
    for key, value in (item for override in param_group_overrides for item in (override or {}).items()):
        if combined.setdefault(key, value) != value:
            raise ValueError(f"Conflicting overrides for {key}: {combined[key]} and {value}")
    return combined


def _is_vector(param: Any) -> bool:
    return len(param.shape) == 1


def get_standard_config_overrides(config: Any) -> dict[ParamKey, dict[str, Any]]:
    """What the factory does when it is given no overrides."""
    # Callers replace an entry by building an equal key, so the predicate has the name that 0.16 gives it.
    overrides = {ParamKey(name="*.bias", predicate=ParamPredicate("param_len_1", _is_vector)): {"wd_mult": 0.0}}
    if config.decoupled_lr is not None:
        rates = {"max_lr": config.decoupled_lr, "min_lr": config.decoupled_min_lr}
        overrides[ParamKey(attr="is_embedding_or_output_parameter")] = {k: v for k, v in rates.items() if v is not None}
    return overrides
