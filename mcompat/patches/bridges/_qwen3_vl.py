"""Reach Qwen3-VL, which some copies of a bridge have and others with the same version string lack."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

from mcompat.engine import Action, Function, Journal, custom, signature_of
from mcompat.engine.actions import install_wrapper
from mcompat.engine.patch import Probe
from mcompat.patches.bridges._targets import MODELS

MBRIDGE_VL = ("mbridge.models", "qwen3_vl")
MEGATRON_BRIDGE_VL = (f"{MODELS}.qwen_vl", "modelling_qwen3_vl")


def rejects(keyword: str) -> Probe:
    def probe(function: Function) -> bool:
        parameters = signature_of(function).parameters
        return keyword not in parameters and all(
            p.kind is not inspect.Parameter.VAR_KEYWORD for p in parameters.values()
        )

    return probe


def wrap_if_present(home: tuple[str, str], target: str, make: Callable[[Any], Function], needed: Probe) -> Action:
    """Wrap "module:name" below `home`, once the package that every copy has, and that imports it, is complete."""
    package, child = home
    module, _, path = target.partition(":")
    *classes, name = path.split(".")

    def owner() -> Any:
        found = sys.modules.get(f"{package}.{child}.{module}" if child else f"{package}.{module}")
        return getattr(found, classes[0], None) if classes else found

    def install(_: object, journal: Journal) -> None:
        install_wrapper(journal, owner(), name, make)

    return custom(package, install, needed=lambda _: hasattr(owner(), name) and needed(getattr(owner(), name)))
