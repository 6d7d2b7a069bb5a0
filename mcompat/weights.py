"""The weights and config fields that a bridge may pass over, and the errors for all others."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from mcompat.errors import MCompatWarning, UnsupportedError, UsageError

_VALUE_HEAD = ("output_layer.value_weight", "output_layer.value_bias")
_SHOWN = 40

_unmapped: set[str] = set()
_optional: set[str] = set()
_mismatched: set[str] = set()


def declare_unmapped(*patterns: str) -> None:
    """Let the bridges skip Megatron parameters that have no Hugging Face counterpart, in loads and in exports.

    A pattern is a parameter's global name, with shell wildcards: "decoder.layers.*.gate.weight". A parameter that
    the bridge can map is converted even if a pattern matches it. Call this on every rank, before building the model.
    """
    _unmapped.update(_checked(patterns, "declare_unmapped"))


def allow_partial_load(*patterns: str) -> None:
    """Let the bridges load a checkpoint that lacks these weights, or that has them where the model does not.

    A pattern is a Hugging Face name, with shell wildcards: "model.layers.3.*", or "*" for any. A parameter whose
    weight is missing keeps its value, and a weight that can be loaded still is. Call this on every rank, before
    building the model.
    """
    _optional.update(_checked(patterns, "allow_partial_load"))


def allow_config_mismatch(*fields: str) -> None:
    """Let the bridges build a model although Megatron cannot express these fields of its Hugging Face config.

    The model then computes something else than transformers. A field is named as the error names it, such as
    "rope_scaling", with shell wildcards. A value that can be carried over still is. Call this on every rank.
    """
    _mismatched.update(_checked(fields, "allow_config_mismatch"))


def _checked(patterns: Sequence[object], function: str) -> list[str]:
    names = [pattern for pattern in patterns if isinstance(pattern, str) and pattern]
    if not names or len(names) != len(patterns):
        raise UsageError(f"{function} takes one or more name patterns, each a non-empty string, not {patterns!r}")
    return names


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def any_declared() -> bool:
    return bool(_unmapped or _optional)


def is_value_head(name: str) -> bool:
    return name.endswith(_VALUE_HEAD)


def is_declared(name: str) -> bool:
    return bool(_unmapped) and matches_any(name, _unmapped)


def is_optional(name: str) -> bool:
    return matches_any(name, _optional)


def listed(names: Collection[str]) -> str:
    lines = sorted(names)[:_SHOWN]
    if len(names) > _SHOWN:
        lines.append(f"... and {len(names) - _SHOWN} more")
    return "".join(f"\n  {line}" for line in lines)


def reject_unmapped(names: Collection[str]) -> None:
    if names:
        raise UsageError(
            f"The bridge has no Hugging Face mapping for these Megatron parameters:{listed(names)}\n"
            f"If they are not meant to be loaded or exported, call mcompat.declare_unmapped({min(names)!r}, ...) "
            "on every rank before building the model. Wildcards are allowed."
        )


def reject_missing(missing: Mapping[str, Sequence[str]], checkpoint: object) -> None:
    """`missing` gives, for a Megatron parameter, those of its Hugging Face weights that the checkpoint lacks."""
    required = {name for names in missing.values() for name in names if not is_optional(name)}
    if required:
        raise UsageError(
            f"The checkpoint {checkpoint} lacks these weights:{listed(required)}\n"
            f"To load the rest, call mcompat.allow_partial_load({min(required)!r}, ...) "
            "on every rank before building the model. Wildcards are allowed."
        )


def reject_unused(names: Collection[str], checkpoint: object, is_certain: bool) -> None:
    if required := {name for name in names if not is_optional(name)}:
        message = (
            f"The bridge maps no parameter to these weights of the checkpoint {checkpoint}:{listed(required)}\n"
            f"The model would compute without them. To allow that, call mcompat.allow_partial_load({min(required)!r}, "
            "...) on every rank before building the model. Wildcards are allowed."
        )
        if is_certain:
            raise UsageError(message)
        warnings.warn(message, MCompatWarning, stacklevel=2)


def reject_unsaved(names: Collection[str], strict: bool) -> None:
    message = f"the model gave no value for these weights of its checkpoint:{listed(names)}"
    if names and strict:
        raise UsageError(
            f"{message}\nTo save without them, call mcompat.allow_partial_load({min(names)!r}, ...) on every rank. "
            "Wildcards are allowed."
        )
    if names:
        warnings.warn(f"Saved with strict=False, though {message}", MCompatWarning, stacklevel=2)


def reject_mismatches(reasons: Mapping[str, str]) -> None:
    """`reasons` says, for a field of the Hugging Face config, why Megatron cannot follow it."""
    if refused := {field: why for field, why in reasons.items() if not matches_any(field, _mismatched)}:
        raise UnsupportedError(
            "Megatron would compute something else than the Hugging Face config says:"
            f"{listed([f'{field}: {why}' for field, why in refused.items()])}\n"
            f"To go on all the same, call mcompat.allow_config_mismatch({', '.join(map(repr, refused))}) on every rank."
        )


def report_partial_load(parameters: Collection[str]) -> None:
    if parameters:
        logging.getLogger("mcompat").warning("Partial load. These parameters keep their values:%s", listed(parameters))
