"""The records that patch files declare."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Literal

from mcompat.engine.journal import Journal

Function = Callable[..., Any]
Probe = Callable[[Any], bool]
# Unpatched, the program stops with an error; runs and is wrong; or runs under another convention.
Kind = Literal["compatibility", "correction", "alignment"]
SUPPLYING_VERBS = ("add", "alias", "alias-module", "provide-module")


@dataclass(frozen=True, eq=False)
class Action:
    """One change, made when `module` is imported."""

    verb: str
    module: str
    target: str  # "module:attribute", or a module's name
    install: Callable[[ModuleType, Journal], None]
    needed: Callable[[ModuleType], bool] | None = None  # asked on every release: is the fault there?
    when: Mapping[str, str] = field(default_factory=dict)  # narrows the patch's ranges for this action
    # Asked only where the version leaves a doubt: is this the code that the action was written for?
    confirm: Callable[[ModuleType], bool] | None = None
    looks: bool = True  # whether either of the two looks at the code; if not, the range is the only evidence
    around: Callable[[], AbstractContextManager[object]] | None = None  # runs around the module's own code
    sources: Mapping[str, str] = field(default_factory=dict)  # each name or module supplied, and what it stands for


@dataclass(frozen=True, eq=False)
class Patch:
    """One drift and its fix. All of its actions apply, or none."""

    id: str
    symptom: str
    when: Mapping[str, str]  # package name to version range; "" is any version
    actions: Sequence[Action]
    opt_in: bool = False
    kind: Kind = "compatibility"
    # What the patch makes work, for `mcompat scan`, where the actions' targets do not say it all:
    # "module:name", "module:Class.attribute" or "module:function(keyword)".
    covers: Sequence[str] = ()
    # What it only lets through, in the same notation: a stand-in that raises when used, or a keyword or field
    # that is refused unless it is neutral.
    refuses: Sequence[str] = ()
    formerly: Sequence[str] = ()  # ids that were renamed to this one or merged into it, and that still select it
    doc: str = ""  # the manifest fills this in from the file's docstring
    subject: str = ""  # and this from its folder
