"""Decide from versions and settings alone what each patch will do. Pure: the doctor calls it too."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from mcompat.engine.patch import Action, Patch
from mcompat.engine.selection import Selection
from mcompat.engine.status import PatchStatus, status_of
from mcompat.versions.locate import Installed
from mcompat.versions.ranges import Fit, fit, untested

Lookup = Callable[[str], Installed | None]


@dataclass(frozen=True)
class Decision:
    """`actions` are those that will be tried; with `Fit.UNSURE`, a missing target is no failure."""

    status: PatchStatus
    actions: Mapping[Action, Fit]


def describe(when: Mapping[str, str]) -> str:
    return " and ".join(f"{package} {range_}".strip() for package, range_ in when.items())


def _fit(when: Mapping[str, str], lookup: Lookup) -> tuple[Fit, str]:
    """The weakest fit among the packages, with the reason if it is not YES."""
    weakest = (Fit.YES, "")
    for package, range_ in when.items():
        found = lookup(package)
        if found is None:
            return Fit.NO, f"{package} is not installed"
        this = fit(found.version, range_)
        if this is Fit.NO:
            return this, f"for {package} {range_}; {found.version} is installed"
        if doubt := untested(package, found.version):
            weakest = min(weakest, (min(this, Fit.UNTESTED), doubt))
        elif this is Fit.UNSURE:
            weakest = (this, f"{package} {found.version} may or may not hold the code of {range_}")
    return weakest


def decide(patch: Patch, selection: Selection, lookup: Lookup) -> Decision:
    if reason := selection.why_off(patch):
        return Decision(status_of(patch, "disabled", reason), {})
    overall, reason = _fit(patch.when, lookup)
    actions: dict[Action, Fit] = {}
    for action in patch.actions if overall else ():
        own, own_reason = _fit(action.when, lookup)
        both = min(overall, own)
        if both is Fit.YES or (both and action.looks):
            actions[action] = both
        elif both:
            reason = f"{_fit({**action.when, **patch.when}, lookup)[1] or own_reason}, and no probe can confirm it"
            if both is Fit.UNTESTED:  # the others would be half of the patch
                return Decision(status_of(patch, "skipped", reason), {})
        else:
            reason = reason or own_reason
    if not actions:
        return Decision(status_of(patch, "skipped", reason), {})
    waiting = f"applies when {next(iter(actions)).module} is imported, if the code there needs it"
    return Decision(status_of(patch, "pending", waiting), actions)


def plan(patches: Sequence[Patch], selection: Selection, lookup: Lookup) -> list[Decision]:
    return [decide(patch, selection, lookup) for patch in patches]
